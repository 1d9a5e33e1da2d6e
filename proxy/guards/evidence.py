"""Adding a step to a thread's evidence of a loop."""

import re
from array import array
from fnmatch import fnmatchcase
from itertools import zip_longest
from zlib import crc32

from msgspec.structs import replace

from proxy.core.chat import ToolCall, Turn
from proxy.guards import progress
from proxy.guards.progress import Seen, Weight
from proxy.guards.verdict import NewStep
from proxy.policy.schema import Loops
from proxy.runs import memory
from proxy.runs.fingerprints import action_print, word_hashes, words
from proxy.runs.results import Result, read_result, result_text
from proxy.runs.state import ActionPrint, LoopState, StepPrint
from proxy.runs.steps import Action, Step

RECENT_STEPS = 12
LONGEST_CYCLE = 10
_ECHOED_CHARS = 8000
_NUMBERING = re.compile(
    r"\A\W{0,8}(?:\d{1,6}|(?:\w{1,12} )?step[\W_]{0,3}\d{1,6}(?:(?: of |/)\d{1,6}(?: max.{0,20})?)?)", re.IGNORECASE
)


def watched(action: Action, loops: Loops) -> Action | None:
    """Without its calls of exempt tools."""

    def is_exempt(call: ToolCall) -> bool:
        names = (call.name, call.arguments[:200]) if call.freeform else (call.name,)
        return any(fnmatchcase(name, glob) for glob in loops.exempt_tools for name in names)

    calls = tuple(call for call in action.calls if not is_exempt(call)) if loops.exempt_tools else action.calls
    return replace(action, calls=calls) if calls else None


def add_step(state: LoopState, new: NewStep, step: Step, loops: Loops) -> tuple[LoopState, Weight]:
    turns, action, spelled = step.results, state.pending, ""
    if step.action is not None:
        own = watched(step.action, loops)
        action = action_print(own) if own else None
        if own and len(own.calls) < len(step.action.calls):
            turns = [turn for turn in turns if turn.call_id in ("", *[call.id for call in own.calls])]
        spelled = " ".join([call.arguments[:_ECHOED_CHARS] for call in step.action.calls[:8]])
    if action is None:
        return state, progress.NEUTRAL
    same_call = memory.last_sighting(state.sightings, action.whole)
    result = _read(state, action, spelled, turns, step.beside, is_thorough=False)
    if not state.sightings:
        same_call = same_step = _from_recent_steps(state, action, result)
    else:
        same_step = memory.last_sighting(state.sightings, action.whole, result.shape, result.whole)
    if same_call and not same_step:
        result = _read(state, action, spelled, turns, step.beside, is_thorough=True)
        same_step = memory.last_sighting(state.sightings, action.whole, result.shape, result.whole)
    answer = ~(result.error or result.answer) & 0xFFFFFFFF  # kept among the lines
    unseen = memory.unseen_lines(state.lines, [*result.lines, answer])
    news = [line for key, line in result.lines.items() if key in unseen]
    if new.is_rebuilt and action.purpose != "speech" and len(result.lines) > 1:  # else it is rather a batch's next item
        news = [line for line in news if not _echoes(line, state.said)]
    seen = Seen(new, action, result, same_call, same_step, len(news), answer not in unseen)
    weight = progress.NEW if _has_unseen_media(turns) else progress.weigh(state, seen)
    if new.delegates_again:
        is_news = weight.amount < 0 and not result.error
        weight = Weight(progress.SLIGHT if is_news else progress.RETRIED, "delegation", weight.distance)

    latest, number = StepPrint(action, result.whole, result.answer, result.error, result.shape), state.step_count + 1
    made_progress = state.progress + (weight.amount < 0)
    times = min(255, same_step.times + 1) if same_step else 1
    sighting = memory.Sighting(action.whole, result.shape, result.whole, number, made_progress, times)
    return replace(
        state, steps=(*state.steps[1 - RECENT_STEPS :], latest), step_count=number, progress=made_progress,
        staleness=max(0, state.staleness + weight.amount), kind=weight.kind,
        cycles=_cycles(state, latest) if weight.distance else (),
        sightings=memory.with_sighting(state.sightings, sighting, same_step),
        lines=memory.with_lines(state.lines, unseen), edges=result.edges,
        changed_at=number if not weight.kind and progress.is_change(state, seen) else state.changed_at,
        tool_seconds=0 if result.error else new.tool_seconds,
        trail=crc32(array("I", [action.whole, result.whole]), state.trail),
    ), weight  # fmt: skip


def _read(
    state: LoopState, action: ActionPrint, spelled: str, turns: list[Turn], beside: list[Turn], *, is_thorough: bool
) -> Result:
    def read(turns: list[Turn], beside: list[Turn]) -> Result:
        echoes = {*array("H", action.words), *word_hashes(spelled)}
        is_other_call = bool(state.steps) and state.steps[-1].action.whole != action.whole
        return read_result(turns, beside, echoes, state.edges, is_thorough=is_thorough, is_other_call=is_other_call)

    if len(turns) == 1 and state.steps and sum(state.cycles[:1]) >= 2:
        # Some frameworks add a warning of their own to a result that keeps coming back.
        plain = read([replace(turns[0], text=result_text(turns[0]).rpartition("\n\n")[0])], beside)
        if plain.whole == state.steps[-1].result:
            return plain
    return read(turns, beside)


def _from_recent_steps(state: LoopState, action: ActionPrint, result: Result) -> memory.Sighting | None:
    """Format 1 kept nothing else."""
    for number, step in zip(range(state.step_count, 0, -1), reversed(state.steps), strict=False):
        if (step.action.whole, step.result) == (action.whole, result.whole):
            return memory.Sighting(action.whole, result.shape, result.whole, number, state.progress, 1)
    return None


def _has_unseen_media(turns: list[Turn]) -> bool:
    """What lies behind a link or a file's id may have changed."""
    return any([not each.data or "://" in each.data[:16] for turn in turns for each in turn.media])


def stems(text: str) -> bytes:
    """Hashes of the starts of its words, so that "clicked" echoes "click"."""
    return array("H", {crc32(word[:4]) & 0xFFFF for word in words(text[:2000].replace("_", " "))}).tobytes()


def _echoes(line: bytes, said: bytes) -> bool:
    """An agent that rebuilds one message keeps a numbered list there of what the model said and did."""
    own = set(array("H", stems(_NUMBERING.sub("", line.decode(errors="ignore")))))
    return 3 * len(own.intersection(array("H", said))) >= 2 * len(own)


def _cycles(state: LoopState, latest: StepPrint) -> tuple[int, ...]:
    runs = zip_longest(state.steps[: -LONGEST_CYCLE - 1 : -1], state.cycles, fillvalue=None)
    return tuple(
        (run or 0) + 1 if step and (step.result, step.action.whole) == (latest.result, latest.action.whole) else 0
        for step, run in runs
    )
