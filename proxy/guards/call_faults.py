"""Whether a reply's tool calls fit the tools that were offered."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from proxy.apis.request import Request
from proxy.core.chat import Reply, ToolCall
from proxy.core.cpu_limit import within_cpu_seconds
from proxy.core.json import decode, encode

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_CHECKED_CHARS = 100_000  # of arguments, and of a schema
_CHECKING_SECONDS = 0.03  # for one reply; a small schema can take exponential time
_NAMED_TOOLS = 200


def call_fault(request: Request, reply: Reply) -> tuple[str, str] | None:
    """(what to count, what to tell the model)"""
    if not (request.tools and reply.calls) or reply.truncated:
        return None
    _checker(b"{}")  # so that no import is interrupted
    return within_cpu_seconds(_CHECKING_SECONDS, lambda: _first_fault(request, reply))


def _first_fault(request: Request, reply: Reply) -> tuple[str, str] | None:
    for call in reply.calls:
        if call.name not in request.tools:
            if not request.builtin_tools:
                offered = ", ".join([*request.tools][:_NAMED_TOOLS])
                return "unknown_tool", f"There is no tool named {call.name[:64]}. The tools are: {offered}."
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
        error = next(_checker(text).iter_errors(arguments), None)
    except Exception:  # the caller's schema is broken or refers elsewhere, which is not the model's fault
        return None
    return f"broke its schema at {error.json_path}: {error.message[:300]}" if error else None


@lru_cache(maxsize=256)
def _checker(schema: bytes) -> "Validator":
    from jsonschema import Draft202012Validator, validators  # slow to import, and unused by text agents
    from referencing import Registry

    value = decode(schema)
    return validators.validator_for(value, Draft202012Validator)(value, registry=Registry())  # which fetches nothing
