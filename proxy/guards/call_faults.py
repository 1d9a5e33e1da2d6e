"""Whether a reply's tool calls fit the tools that were offered."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from proxy.apis.request import Request
from proxy.core.chat import Reply, ToolCall
from proxy.core.json import decode, encode

_CHECKED_CHARS = 100_000  # of arguments, and of a schema


def call_fault(request: Request, reply: Reply) -> tuple[str, str] | None:
    """(what to count, what to tell the model)"""
    for call in reply.calls if request.tools and not reply.truncated else ():
        if call.name not in request.tools:
            if not request.builtin_tools:
                return (
                    "unknown_tool",
                    f"There is no tool named {call.name[:64]}. The tools are: {', '.join(request.tools)}.",
                )
        elif not call.freeform and (fault := _argument_fault(call, request.tools[call.name])):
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
