"""What a chat request written for one provider must add or drop to be accepted by another."""

import hashlib

from proxy.core.dialects import Dialect
from proxy.core.json import Json, as_dicts

_MESSAGE_FIELDS = frozenset({"role", "content", "name", "tool_calls", "tool_call_id", "function_call"})
_CALL_FIELDS = frozenset({"id", "type", "function", "custom"})
_FOREIGN_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def adapt_to_dialect(fields: Json, history: list[Json], dialect: Dialect) -> Json:
    """Top-level changes; None removes a field."""
    allowed = dialect.only_fields
    changes: Json = {key: None for key in fields if key in dialect.drops_fields or (allowed and key not in allowed)}
    if fields.get("n") == 1:
        changes["n"] = None  # newer models refuse any explicit n
    messages: list[Json] = []
    for message in history:
        if dialect.short_call_ids and message["role"] == "user" and messages and messages[-1]["role"] == "tool":
            messages.append({"role": "assistant", "content": "I have the results."})
        messages.append(_adapt_message(message, dialect))
    return changes | {"messages": messages}


def _adapt_message(original: Json, dialect: Dialect) -> Json:
    message = {key: value for key, value in original.items() if key in _MESSAGE_FIELDS}
    if message["role"] == "developer" and not dialect.knows_developer_role:
        message["role"] = "system"
    if message["role"] == "assistant" and dialect.needs_reasoning_content:
        message["reasoning_content"] = original.get("reasoning_content") or " "
    if calls := as_dicts(message.get("tool_calls")):
        message["tool_calls"] = [_adapt_call(call, dialect) for call in calls]
    if dialect.short_call_ids and "tool_call_id" in message:
        message["tool_call_id"] = _short_id(message["tool_call_id"])
    return message


def _adapt_call(original: Json, dialect: Dialect) -> Json:
    call = {key: value for key, value in original.items() if key in _CALL_FIELDS}
    if dialect.needs_thought_signature:
        call["extra_content"] = original.get("extra_content") or _FOREIGN_SIGNATURE
    if dialect.short_call_ids:
        call["id"] = _short_id(call.get("id"))
    return call


def _short_id(call_id: object) -> str:
    text = str(call_id)
    return text if len(text) == 9 and text.isalnum() else hashlib.sha256(text.encode()).hexdigest()[:9]
