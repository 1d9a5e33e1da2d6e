"""Did this step show anything new? Each step gets a weight: above zero if it is stale, and below if it is progress."""

from array import array
from typing import NamedTuple

from msgspec import Struct

from proxy.guards.verdict import NewStep
from proxy.runs.fingerprints import SAMPLED_WORDS, likeness
from proxy.runs.memory import Sighting, last_sighting
from proxy.runs.results import Result
from proxy.runs.state import ActionPrint, LoopState, StepPrint

RETRIED = 4  # it tried much the same thing again, to the same effect
STALE = 3  # such as an equal call with an unchanged, good result, which may be a short wait
DOUBTFUL = 1.5  # such as a long result in which a number changed
SLIGHT = 1  # such as a failure that it may be waiting out
WAITING_SECONDS = 2
SURELY_WAITING_SECONDS = 10
NEAR = 3  # steps; to look again at something from further back is common in healthy runs
BRIEF_BYTES, SENTENCE_BYTES = 40, 200
FEW_WORDS = 6
LITTLE_NEW = 0.1  # of a result's lines
BUSY = 0.4  # the share of steps with progress above which a run is not going round
UNLIKE, ALIKE_ACTIONS, NEAR_COPY = 0.3, 0.5, 0.7  # shares of their words that two calls have in common
ALIKE_THOUGHTS = 0.85


class Weight(NamedTuple):
    amount: float
    kind: str = ""  # of loop, for a stale step
    distance: int = 0  # how many steps back its like was


NEUTRAL = Weight(0)
NEW_WORDS = Weight(-1)  # a reply with no action
NEW = Weight(-RETRIED)  # straight after a stale step, it makes up for that one alone
NEW_AGAIN = Weight(-2 * RETRIED)


class Seen(Struct, frozen=True):
    """A step beside what its thread had seen before."""

    new: NewStep
    action: ActionPrint
    result: Result
    same_call: Sighting | None
    same_step: Sighting | None
    new_lines: int  # of the result's sample
    is_old_answer: bool  # some call had this result, however long ago


def weigh(state: LoopState, seen: Seen) -> Weight:
    is_speech = seen.action.purpose == "speech"
    weight = _repeat(state, seen) or (_talk(state, seen) if is_speech else _variation(state, seen))
    if weight is None:
        return NEW_WORDS if is_speech else NEUTRAL if seen.is_old_answer else NEW if state.kind else NEW_AGAIN
    return _unless_waiting(state, seen, weight) if weight.kind else weight


def is_change(state: LoopState, seen: Seen) -> bool:
    """Such as an edit. Whatever was looked at before may be different now."""
    result = seen.result
    is_stock_answer = result.size <= BRIEF_BYTES and seen.is_old_answer and not (result.error or result.has_numbers)
    is_done = result.meaning == "done" or seen.action.purpose == "handoff" or is_stock_answer
    return is_done and not seen.same_call and seen.action.purpose not in ("speech", "note")


def _repeat(state: LoopState, seen: Seen) -> Weight | None:
    """The same call as some time before, with nothing new in its result."""
    earlier, is_sure = _like_step(state, seen)
    if not earlier:
        return None
    if _has_reason_to_repeat(state, seen, earlier):
        return NEUTRAL
    distance = state.step_count + 1 - earlier.step
    is_habit = earlier.times > 1 and state.progress - earlier.progress <= BUSY * distance
    is_stubborn = seen.result.error or (is_habit and earlier.times > 2)
    amount = DOUBTFUL if not is_sure else RETRIED if is_stubborn else STALE
    return Weight(
        amount * (1 if is_habit else min(1, NEAR / distance)), "repeat" if distance == 1 else "cycle", distance
    )


def _like_step(state: LoopState, seen: Seen) -> tuple[Sighting | None, bool]:
    """Also whether it is sure that nothing is new."""
    result = seen.result
    if seen.same_step or not seen.same_call:
        return seen.same_step, True
    same_shape = last_sighting(state.sightings, seen.action.whole, result.shape)
    if same_shape and result.error:
        return same_shape, True
    if not seen.new_lines and (seen.new.is_rebuilt or not result.is_sampled):
        return seen.same_call, seen.new.is_rebuilt and not result.is_sampled
    tells_progress = result.meaning == "pending" or any(b"%" in line for line in result.lines.values())
    return None if tells_progress or seen.new_lines >= LITTLE_NEW * len(result.lines) else same_shape, False


def _has_reason_to_repeat(state: LoopState, seen: Seen, earlier: Sighting) -> bool:
    result = seen.result
    if earlier.step < state.changed_at and not _undoes_change(state, seen):
        return True
    if earlier.step <= state.heard_at and not result.error:
        return True
    # Such as "next page" or a transfer, whose effect shows in the steps or the words around it.
    is_formality = result.is_short and (result.meaning == "done" or seen.action.purpose == "handoff")
    return is_formality and (state.progress > earlier.progress or _has_new_thought(state, seen.action))


def _undoes_change(state: LoopState, seen: Seen) -> bool:
    """It looks at nothing, but does again what the last change was a variation of."""
    change = _since_last_change(state).get(state.step_count + 1 - state.changed_at)
    is_alike = change and likeness(change.action.words, seen.action.words) >= ALIKE_ACTIONS
    return bool(is_alike and seen.result.meaning == "done")


def _has_new_thought(state: LoopState, action: ActionPrint) -> bool:
    is_long = _words_in(action.thought) == SAMPLED_WORDS
    return is_long and all(likeness(action.thought, step.action.thought) < ALIKE_ACTIONS for step in state.steps)


def _since_last_change(state: LoopState) -> dict[int, StepPrint]:
    """The recent steps, by their distance. The change itself is among them."""
    return dict(enumerate(state.steps[: -(state.step_count - state.changed_at) - 2 : -1], 1))


def _variation(state: LoopState, seen: Seen) -> Weight | None:
    """Another call, with a result that a recent one had."""
    action, result = seen.action, seen.result
    same = {
        distance: step
        for distance, step in _since_last_change(state).items()
        if step.answer == result.answer or 0 != step.error == result.error
    }
    if not same:
        return None
    nearest, earlier = min(same), [step.action for step in same.values()]
    same_thought = any(likeness(action.thought, other.thought) >= ALIKE_THOUGHTS for other in earlier)
    if _suits_a_batch(seen, same[nearest], same_thought) and _is_next_item(action, earlier, is_nudged=state.nudged):
        return NEUTRAL
    alike = same_thought or likeness(action.words, earlier[0].words) >= ALIKE_ACTIONS
    kind = "same_error" if result.error else "same_thought" if same_thought else "same_result"
    return Weight(RETRIED if alike and nearest == 1 else STALE, kind, nearest)


def _suits_a_batch(seen: Seen, earlier: StepPrint, same_thought: bool) -> bool:
    """Whether many items might each get this result."""
    action, result = seen.action, seen.result
    if result.meaning in ("nothing", "miss"):  # unless it names the same part of each call as what is missing
        return not (result.blames_call and earlier.answer == result.answer)
    if result.meaning != "content":
        return not result.error
    is_verdict = result.size <= (BRIEF_BYTES if action.length >= FEW_WORDS else SENTENCE_BYTES)  # such as "in stock"
    return is_verdict and not (same_thought and _words_in(action.thought) > 2 * FEW_WORDS)


def _words_in(sample: bytes) -> int:
    return len(sample) // 2


def _is_next_item(action: ActionPrint, earlier: list[ActionPrint], *, is_nudged: bool) -> bool:
    """A batch fills one call with other values. A rewording changes options, or adds, drops or brings back words."""
    own, others = set(array("H", action.words)), [set(array("H", other.words)) for other in earlier]
    alike = likeness(action.words, earlier[0].words)
    if (alike >= ALIKE_ACTIONS and action.options != earlier[0].options) or (alike >= NEAR_COPY and is_nudged):
        return False
    if alike < UNLIKE or len(own) == SAMPLED_WORDS or (action.length == earlier[0].length and own != others[0]):
        return True
    values = own - own.intersection(*others)
    return not (own <= others[0] or own >= others[0]) and 2 * len(values.difference(*others)) >= len(values)


def _talk(state: LoopState, seen: Seen) -> Weight | None:
    """A reply with no action, which a program answered as it has before."""
    action, result = seen.action, seen.result
    for distance, step in enumerate(reversed(state.steps), 1):
        if step.shape == result.shape and step.action.purpose == "speech":
            is_complaint = result.meaning == "error" or (seen.new.is_markup and _words_in(action.words) < SAMPLED_WORDS)
            if is_complaint or (
                step.result == result.whole and likeness(action.words, step.action.words) >= ALIKE_THOUGHTS
            ):
                return Weight(RETRIED, "no_action", distance)
    return None


def _unless_waiting(state: LoopState, seen: Seen, weight: Weight) -> Weight:
    new, meaning, purpose = seen.new, seen.result.meaning, seen.action.purpose
    # One call may sleep and the next look. A job that says it is at work is also waited on while the model thinks.
    seconds = max(new.step_seconds if meaning == "pending" else new.tool_seconds, state.tool_seconds)
    is_slow_anyway = new.is_rebuilt and not purpose  # as a browser is
    if seconds < (SURELY_WAITING_SECONDS if is_slow_anyway else WAITING_SECONDS):
        return weight
    means_to_wait = not {purpose, state.steps[-1].action.purpose}.isdisjoint(("wait", "sleep"))
    slight = Weight(SLIGHT, weight.kind)
    match meaning:
        case "timeout":
            return NEUTRAL if purpose == "wait" else weight
        case "error":  # perhaps a server is still coming up
            return slight if means_to_wait else weight
        case "miss":
            return NEUTRAL if means_to_wait else slight
    return NEUTRAL
