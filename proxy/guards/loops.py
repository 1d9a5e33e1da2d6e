"""The loop guard. It measures progress, not repetition.

Each step that shows nothing new adds to a conversation's staleness, and any step that does sets it back to zero.
Past one level the model is nudged; past a higher one, the run is stopped.
"""

from fnmatch import fnmatchcase
from itertools import zip_longest

from proxy.apis.view import ToolCall
from proxy.conversation import prints
from proxy.conversation.memory import Memory, StepPrint, Stop
from proxy.conversation.steps import Step
from proxy.policy.schema import Loops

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


def observe(memory: Memory, step: Step, loops: Loops, tool_seconds: float) -> int:
    """Adds a step to the evidence. Gives how many steps back its like was, or 0 if it showed something new."""
    calls: tuple[ToolCall, ...] = ()
    turns, action = step.results, memory.pending
    if step.action is not None:
        calls = watched_calls(step.action.calls, loops)
        action = prints.action_print(step.action.thought, calls) if calls else None
        if len(calls) < len(step.action.calls):
            watched = {call.id for call in calls}
            turns = [turn for turn in turns if turn.call_id in watched or not turn.call_id]
    if action is None:
        return 0
    results = [prints.result_text(turn) for turn in turns]
    steady = [prints.steady(result) for result in results]
    if len(results) == 1 and memory.steps and sum(memory.cycles[:1]) >= 2:
        # Some frameworks add a warning of their own to a result that keeps coming back.
        plain = results[0].rpartition("\n\n")[0]
        if prints.result_print([prints.steady(plain)]) == memory.steps[-1].result:
            results, steady = [plain], [prints.steady(plain)]
    failed = any(turn.failed for turn in turns) or prints.is_setback(results)
    setback = prints.setback_print(steady, calls, action) if failed else 0
    latest = StepPrint(action, prints.result_print(steady), prints.answer_print(results, steady), setback)
    is_speech = step.action.is_speech if step.action else not memory.awaits_result
    # We can't compare pictures, so one is always news.
    is_news = tool_seconds >= WAITING_SECONDS or any(turn.has_media for turn in turns)
    _follow_cycles(memory, latest)
    distance = 0 if is_news else _weigh_repeat(memory, latest) or _weigh_variation(memory, latest, results, is_speech)
    if not distance:
        forgive(memory)
        memory.last_progress = memory.step_count
    memory.steps = [*memory.steps[1 - REMEMBERED_STEPS :], latest]
    memory.step_count += 1
    return distance


def observe_empty_reply(memory: Memory) -> None:
    _add(memory, "empty", STALE)
    memory.cycles = [sum(memory.cycles[:1]) + 1]


def forgive(memory: Memory) -> None:
    memory.staleness = 0
    memory.loop_kind, memory.nudged, memory.cycles = "", False, []


def _add(memory: Memory, kind: str, weight: float) -> None:
    memory.loop_kind = kind
    memory.staleness += weight


def _is_repeat(one: StepPrint, other: StepPrint) -> bool:
    return one.result == other.result and one.action.whole == other.action.whole


def _follow_cycles(memory: Memory, latest: StepPrint) -> None:
    runs = zip_longest(memory.steps[: -LONGEST_CYCLE - 1 : -1], memory.cycles, fillvalue=None)
    memory.cycles = [(run or 0) + 1 if step and _is_repeat(step, latest) else 0 for step, run in runs]


def _weigh_repeat(memory: Memory, latest: StepPrint) -> int:
    for distance, step in enumerate(reversed(memory.steps), 1):
        if _is_repeat(step, latest):
            # Looking again at something from a while ago is common in healthy runs, so it weighs less.
            weight = (RETRIED if latest.setback else STALE) * min(1, 3 / distance)
            _add(memory, "repeat" if distance == 1 else "cycle", weight)
            return distance
    return 0


def _weigh_variation(memory: Memory, latest: StepPrint, results: list[str], is_speech: bool) -> int:
    action = latest.action
    same = {
        distance: step.action
        for distance, step in enumerate(reversed(memory.steps), 1)
        if (step.answer == latest.answer or 0 != step.setback == latest.setback)
        # A person may well say "no" or "next" again and again, to replies that differ.
        and (not is_speech or prints.likeness(action.words, step.action.words) >= ALIKE_THOUGHTS)
    }
    if not same:
        return 0
    nearest = min(same)
    acknowledged = not latest.setback and all(map(prints.is_acknowledgement, results))
    if acknowledged and not prints.only_adds(same[nearest].words, action.words):
        return 0
    same_thought = any(prints.likeness(action.thought, other.thought) >= ALIKE_THOUGHTS for other in same.values())
    alike = same_thought or any(prints.likeness(action.words, other.words) >= ALIKE_ACTIONS for other in same.values())
    kind = "same_error" if latest.setback else "same_thought" if same_thought else "same_result"
    _add(memory, kind, RETRIED if alike else STALE)
    return nearest


def _share_of_stop(memory: Memory, loops: Loops) -> float:
    earned = min(1, max(0, memory.last_progress - 2) / 15)
    level = STOP_AT[loops.sensitivity] * (1 + PATIENCE * earned)
    rounds = max((run / max(3, period) for period, run in enumerate(memory.cycles, 1)), default=0)
    return round(max(memory.staleness / level, rounds / CYCLE_ROUNDS[loops.sensitivity]), 6)


def should_nudge(memory: Memory, loops: Loops) -> bool:
    return memory.staleness > 0 and _share_of_stop(memory, loops) >= NUDGE_SHARE


def verdict(memory: Memory, loops: Loops) -> Stop | None:
    if not memory.staleness or _share_of_stop(memory, loops) < 1 or (loops.nudge and not memory.nudged):
        return None
    fix = "If it is polling on purpose, list the tool in loops.exempt_tools; otherwise see loops.sensitivity."
    message = f"loopfuse stopped this run: again and again, it {WHAT[memory.loop_kind]}. {fix}"
    return Stop("loop_detected", message, "loops")
