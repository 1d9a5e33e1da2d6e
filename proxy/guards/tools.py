"""Tool hygiene: faults in calls and results are always counted, and mended when the policy asks."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from proxy.apis.body import decode, encode
from proxy.apis.view import Reply, ToolCall, View
from proxy.conversation.prints import result_text
from proxy.conversation.steps import ACTION, OBSERVATION, Action, Step
from proxy.policy.schema import Tools

OVERSIZED_CHARS = 100_000  # counted as oversized when the policy sets no size
EMPTY_RESULT = "[The tool ran and returned nothing.]"
_NOTHING = frozenset({"", "null", "None", "undefined"})
_CHECKED_CHARS = 100_000  # of arguments, and of a schema


def shortened(text: str, size: int) -> str:
    kept = max(0, size - 50) // 2
    return f"{text[:kept]}\n[… {len(text) - 2 * kept} characters left out …]\n{text[len(text) - kept :]}"


def mend_results(
    view: View, step: Step | None, rules: Tools, findings: list[str], actions: list[str]
) -> dict[int, str]:
    """Replacement texts by turn. Older results are mended as they were when new, so that prompt caches survive."""
    for turn in step.results if step else ():
        if len(turn.text) > (rules.max_result_chars or OVERSIZED_CHARS):
            findings.append("oversized_result")
        elif len(turn.text) < 40 and not turn.has_media and result_text(turn) in _NOTHING:
            findings.append("empty_result")
    mended: dict[int, str] = {}
    if rules.empty_results == "count" and rules.max_result_chars is None:
        return mended
    for index, turn in enumerate(view.turns):
        if turn.role != "tool" and not (turn.role == "user" and OBSERVATION.match(turn.text)):
            continue
        if rules.max_result_chars and len(turn.text) > rules.max_result_chars:
            mended[index] = shortened(turn.text, rules.max_result_chars)
            actions.append("result-cut")
        elif rules.empty_results == "mark" and not turn.has_media and result_text(turn) in _NOTHING:
            mended[index] = f"{turn.text.strip()} {EMPTY_RESULT}".strip()
            actions.append("result-marked")
    return mended


def holds_streams_back(view: View, rules: Tools) -> bool:
    """Whether a reply may have to be changed after it is complete."""
    checks_calls = rules.invalid_calls == "reask" and bool(view.tools)
    return checks_calls or (rules.invented_observations == "cut" and not view.tools)


def call_fault(view: View, reply: Reply) -> tuple[str, str] | None:
    """(what to count, what to tell the model)"""
    for call in reply.calls if view.tools and not reply.truncated else ():
        if call.name not in view.tools:
            if not view.builtin_tools:
                return (
                    "unknown_tool",
                    f"There is no tool named {call.name[:64]}. The tools are: {', '.join(view.tools)}.",
                )
        elif not call.freeform and (fault := _argument_fault(call, view.tools[call.name])):
            return "invalid_arguments", f"Your arguments for {call.name} {fault}."
    return None


def _argument_fault(call: ToolCall, schema: Any) -> str | None:
    try:
        arguments = decode(call.arguments.encode() or b"{}")
    except (ValueError, RecursionError):
        return "were not valid JSON"
    if type(schema) is not dict or len(call.arguments) > _CHECKED_CHARS or len(text := encode(schema)) > _CHECKED_CHARS:
        return None
    try:
        error = _checker(text)(arguments)
    except Exception:  # the caller's schema is broken or refers elsewhere, which is not the model's fault
        return None
    return f"broke its schema at {error.json_path}: {error.message[:300]}" if error else None


@lru_cache(maxsize=256)
def _checker(schema: bytes) -> Callable[[Any], Any]:
    from proxy.guards.schemas import checker_for  # slow to import, and unused by text agents

    return checker_for(decode(schema))


def invented_observation(reply: Reply) -> int | None:
    """Where the model began to write its tool's answer for it."""
    action = None if reply.calls else ACTION.search(reply.text)
    observed = action and OBSERVATION.search(reply.text, action.end())
    return observed.start() if observed else None


def is_final(reply: Reply, action: Action, rules: Tools) -> bool:
    if reply.calls:
        return any(f"{call.name}(" in rules.final_markers or call.name in rules.final_markers for call in reply.calls)
    text = reply.text[: invented_observation(reply)]
    return any(marker in text for marker in rules.final_markers) or (
        action.is_speech and bool(text.strip()) and not reply.truncated
    )
