"""The loop guard. It measures progress, not repetition.

Each step that shows nothing new adds to a conversation's staleness, and any step that does sets it back to zero.
Past one level the model is nudged; past a higher one, the run is stopped.
"""

from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from proxy.apis.api import ConversationApi
from proxy.apis.responses import COMPACTION
from proxy.core.chat import Reply, ToolCall
from proxy.core.errors import Stop, Stopped
from proxy.guards.verdict import Run, Verdict
from proxy.policy.schema import Loops
from proxy.runs import fingerprints as prints
from proxy.runs.state import LoopState, StepPrint
from proxy.runs.steps import Action, Step, spelled

REMEMBERED_STEPS = 12
LONGEST_CYCLE = 10
WAITING_SECONDS = 10
ALIKE_ACTIONS = 0.5
ALIKE_THOUGHTS = 0.85

# What a stale step weighs. At normal sensitivity, 12 stops a short run.
RETRIED = 4  # it tried much the same thing again, to the same effect
STALE = 3  # anything else, such as an equal call with an unchanged, good result, which may be a short wait
STOP_AT = {"low": 18, "normal": 12, "high": 9}
NUDGE_SHARE = 0.65
PATIENCE = 1.5  # the share by which that level rises as a run makes progress from its 3rd step to its 18th
# A pure cycle earns no patience: this many more rounds stop it, counting a round as at least three steps.
CYCLE_ROUNDS = {"low": 3, "normal": 2, "high": 1.5}

SAME_OPENING = Stop(
    "loop_detected",
    "loopfuse stopped this run: the same task keeps being started from the beginning. "
    "If that is wanted, change loops.openings_per_minute or loops.on_same_opening in the policy.",
    "loops.openings_per_minute",
)
WHAT = {
    "repeat": "made the same call and got the same result",
    "cycle": "went round the same calls and got the same results",
    "same_result": "varied its calls and got the same result",
    "same_error": "kept meeting the same error",
    "same_thought": "kept reasoning in the same words and saw nothing new",
    "empty": "got empty replies from the model",
}


def watched_calls(calls: tuple[ToolCall, ...], loops: Loops) -> tuple[ToolCall, ...]:
    def is_exempt(call: ToolCall) -> bool:
        names = (call.name, call.arguments[:200]) if call.freeform else (call.name,)
        return any(fnmatchcase(name, glob) for glob in loops.exempt_tools for name in names)

    return tuple(call for call in calls if not is_exempt(call)) if loops.exempt_tools else calls


def check_opening(run: Run, verdict: Verdict) -> Verdict:
    if not run.openings or run.openings < (run.rules.loops.openings_per_minute or 0):
        return verdict
    verdict = verdict.found("same_opening").acted("warned", "loops.openings_per_minute")
    return verdict.refused(Stopped(SAME_OPENING)) if run.rules.loops.on_same_opening == "stop" else verdict


def observe(run: Run, verdict: Verdict) -> Verdict:
    """Adds the new steps to the evidence."""
    state, repeats = verdict.state.loop, 0
    for new in verdict.new_steps if run.rules.loops.enabled else ():
        if new.step:
            state, repeats = _add_step(state, new.step, new.tool_seconds, run)
        if new.by_person:
            state = replace(state, nudged=False) if new.step else _forgiven(state)
    if run.state.limits.resumes != run.conversation.resumes or (verdict.starts_again and run.state.stop):
        state = state if run.is_new_thread else _forgiven(state)
    shared = replace(verdict.shared, looping="") if run.state.loop.nudged > state.nudged else verdict.shared
    return replace(verdict, shared=shared, state=replace(verdict.state, loop=state), repeats=repeats)


def _add_step(state: LoopState, step: Step, tool_seconds: float, run: Run) -> tuple[LoopState, int]:
    """Also gives how many steps back its like was, or 0 if it showed something new."""
    calls: tuple[ToolCall, ...] = ()
    turns, action = step.results, state.pending
    if step.action is not None:
        calls = watched_calls(step.action.calls, run.rules.loops)
        action = prints.action_print(step.action.thought, calls) if calls else None
        if len(calls) < len(step.action.calls):
            watched = {call.id for call in calls}
            turns = [turn for turn in turns if turn.call_id in watched or not turn.call_id]
    if action is None:
        return state, 0
    results = [prints.result_text(turn) for turn in turns]
    steady = [prints.steady(result) for result in results]
    if len(results) == 1 and state.steps and sum(state.cycles[:1]) >= 2:
        # Some frameworks add a warning of their own to a result that keeps coming back.
        plain = results[0].rpartition("\n\n")[0]
        if prints.result_print([prints.steady(plain)]) == state.steps[-1].result:
            results, steady = [plain], [prints.steady(plain)]
    failed = any(turn.failed for turn in turns) or prints.is_error(results)
    error = prints.error_print(steady, calls, action) if failed else 0
    latest = StepPrint(action, prints.result_print(steady), prints.answer_print(results, steady), error)
    is_speech = step.action.is_speech if step.action else not run.state.follow.awaits_result
    # We can't compare pictures, so one is always news.
    is_news = tool_seconds >= WAITING_SECONDS or any(turn.media for turn in turns)
    stale = None if is_news else _repeat(state, latest) or _variation(state, latest, results, is_speech)
    steps = (*state.steps[1 - REMEMBERED_STEPS :], latest)
    if stale is None:
        return LoopState(steps, state.step_count + 1, state.step_count, pending=state.pending), 0
    runs = zip_longest(state.steps[: -LONGEST_CYCLE - 1 : -1], state.cycles, fillvalue=None)
    cycles = tuple((run or 0) + 1 if step and _is_repeat(step, latest) else 0 for step, run in runs)
    changes = {"staleness": state.staleness + stale.weight, "kind": stale.kind, "cycles": cycles}
    return replace(state, steps=steps, step_count=state.step_count + 1, **changes), stale.distance


def after_reply(state: LoopState, run: Run, reply: Reply, action: Action) -> LoopState:
    if reply.is_compaction:
        return state
    if reply.is_empty and run.rules.loops.enabled:
        cycles = (sum(state.cycles[:1]) + 1,)
        return replace(state, staleness=state.staleness + STALE, kind="empty", cycles=cycles, pending=None)
    calls = watched_calls(action.calls, run.rules.loops) if run.recogniser.names.session or reply.references else ()
    return replace(state, pending=prints.action_print(action.thought, calls) if calls else None)


def _forgiven(state: LoopState) -> LoopState:
    return replace(state, staleness=0, kind="", nudged=False, cycles=())


class _Stale(NamedTuple):
    distance: int
    kind: str
    weight: float


def _is_repeat(one: StepPrint, other: StepPrint) -> bool:
    return one.result == other.result and one.action.whole == other.action.whole


def _repeat(state: LoopState, latest: StepPrint) -> _Stale | None:
    for distance, step in enumerate(reversed(state.steps), 1):
        if _is_repeat(step, latest):
            # Looking again at something from a while ago is common in healthy runs, so it weighs less.
            weight = (RETRIED if latest.error else STALE) * min(1, 3 / distance)
            return _Stale(distance, "repeat" if distance == 1 else "cycle", weight)
    return None


def _variation(state: LoopState, latest: StepPrint, results: list[str], is_speech: bool) -> _Stale | None:
    action = latest.action
    same = {
        distance: step.action
        for distance, step in enumerate(reversed(state.steps), 1)
        if (step.answer == latest.answer or 0 != step.error == latest.error)
        # A person may well say "no" or "next" again and again, to replies that differ.
        and (not is_speech or prints.likeness(action.words, step.action.words) >= ALIKE_THOUGHTS)
    }
    if not same:
        return None
    nearest = min(same)
    acknowledged = not latest.error and all(map(prints.is_acknowledgement, results))
    if acknowledged and not prints.only_adds(same[nearest].words, action.words):
        return None
    same_thought = any(prints.likeness(action.thought, other.thought) >= ALIKE_THOUGHTS for other in same.values())
    alike = same_thought or any(prints.likeness(action.words, other.words) >= ALIKE_ACTIONS for other in same.values())
    kind = "same_error" if latest.error else "same_thought" if same_thought else "same_result"
    return _Stale(nearest, kind, RETRIED if alike else STALE)


def _share_of_stop(state: LoopState, loops: Loops) -> float:
    earned = min(1, max(0, state.last_progress - 2) / 15)
    level = STOP_AT[loops.sensitivity] * (1 + PATIENCE * earned)
    rounds = max((run / max(3, period) for period, run in enumerate(state.cycles, 1)), default=0)
    return round(max(state.staleness / level, rounds / CYCLE_ROUNDS[loops.sensitivity]), 6)


def nudge(run: Run, verdict: Verdict) -> Verdict:
    state, loops, request = verdict.state.loop, run.rules.loops, verdict.request
    if not (state.staleness and loops.enabled and _share_of_stop(state, loops) >= NUDGE_SHARE):
        return verdict
    if run.is_restart or not isinstance(request.api, ConversationApi) or request.api is COMPACTION:
        return verdict
    if loops.nudge:
        note = getattr(loops.notes, state.kind).replace("{action}", _quoted(verdict.step))
        verdict = verdict.acted("nudged", "loops", notes=(f"{note} {loops.notes.advice}".strip(),))
        verdict = replace(
            verdict.with_state(loop=replace(state, nudged=True)), shared=replace(verdict.shared, looping=state.kind)
        )
    if loops.temperature is not None:
        verdict = replace(verdict, request=request.api.with_temperature(request, loops.temperature))
    if loops.model and not request.references:
        other = run.caller.settings.models.chain(loops.model, request.api.name)[0]
        verdict = verdict.acted("switched", "loops.model", switch_to=other) if other.is_priced else verdict
    return verdict


def _quoted(step: Step | None) -> str:
    if step is None or step.action is None:
        return "your last call"
    text = " ".join(spelled(step.action.calls[0])[:400].split())
    return f"`{text[:160]}…`" if len(text) > 160 else f"`{text}`"


def stop(state: LoopState, loops: Loops) -> Stop | None:
    if (
        not (state.staleness and loops.enabled)
        or _share_of_stop(state, loops) < 1
        or (loops.nudge and not state.nudged)
    ):
        return None
    fix = "If it is polling on purpose, list the tool in loops.exempt_tools; otherwise see loops.sensitivity."
    message = f"loopfuse stopped this run: again and again, it {WHAT[state.kind]}. {fix}"
    return Stop("loop_detected", message, "loops")
