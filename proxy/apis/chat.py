"""OpenAI Chat Completions."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

from proxy.apis import sse
from proxy.apis.api import ConversationApi, Sending, StreamReader, asks_long_cache, content_text
from proxy.apis.body import (
    as_dict,
    as_dicts,
    as_json_text,
    as_text,
    encode,
    model_name,
    optional,
    parse_reply,
    whole_number,
    wrong_type,
)
from proxy.apis.chat_dialects import adapt_to_dialect
from proxy.apis.openai_usage import read_usage
from proxy.apis.view import Json, Media, Reply, Role, ToolCall, Turn, View
from proxy.pricing.rates import Usage
from proxy.upstream.dialects import Dialect

LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
_ROLES: dict[str, Role] = {
    "system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool",
    "function": "tool",
}  # fmt: skip


class Chat(ConversationApi):
    name = "chat"
    path = "/chat/completions"
    prompt_fields = ("tools", "functions", "response_format", "documents", "messages")
    history_field = "messages"

    def read(self, body: Json, raw: bytes | None = None) -> View:
        model, messages = model_name(body), body.get("messages")
        if type(messages) is not list or not messages:
            raise wrong_type("messages", "an array of at least one message")
        media = Media(audio="audio" in (optional(body, "modalities", list) or ()))
        limits = [limit for name in LIMIT_FIELDS if (limit := whole_number(body, name, 1))]
        optional(body, "stream_options", dict)
        tools: dict[str, Any] = {}
        for tool in as_dicts(optional(body, "tools", list)) + as_dicts(optional(body, "functions", list)):
            definition = as_dict(tool.get("function") or tool.get("custom") or tool)
            tools[as_text(definition.get("name"))] = definition.get("parameters")
        return View(
            self, body, raw, model, bool(optional(body, "stream", bool)), _read_turns(messages, media), media, tools,
            builtin_tools="" in tools,
            limit=min(limits, default=None),
            choices=whole_number(body, "n", 1) or 1,
            structured=as_dict(body.get("response_format")).get("type", "text") != "text"
            or type(body.get("tool_choice") or body.get("function_call")) is dict,
            tool_required=body.get("tool_choice") == "required",
            tier=as_text(body.get("service_tier")),
            long_cache=asks_long_cache(body, raw, media),
            session=as_text(body.get("session_id") or body.get("litellm_session_id")),
        )  # fmt: skip

    def changes(self, view: View, sending: Sending) -> Json:
        body, dialect = view.body, sending.dialect
        changes = adapt_to_dialect(body, dialect) if sending.foreign else {}
        limit = sending.limit or view.limit
        if limit is not None and not sending.verbatim:
            given = [name for name in LIMIT_FIELDS if body.get(name) is not None]
            kept = given if dialect.honours_both_limits and len(given) == 1 else [sending.limit_field]
            changes |= dict.fromkeys(given) | dict.fromkeys(kept, limit)
        if view.stream and sending.ask_usage:
            changes["stream_options"] = as_dict(body.get("stream_options")) | {"include_usage": True}
        return changes

    def read_reply(self, body: Json, dialect: Dialect) -> Reply:
        choices = as_dicts(body.get("choices"))
        first = choices[0] if choices else {}
        message = as_dict(first.get("message"))
        reply = Reply(
            _loose_text(message.get("content")), _read_calls(message), read_usage(body.get("usage"), dialect),
            truncated=first.get("finish_reason") == "length", error=_error_in(body, first),
        )  # fmt: skip
        if reply.usage:
            reply.usage.tier = as_text(body.get("service_tier"))
        else:
            reply.output_bytes = len(encode(choices))
        return reply

    def stream_reader(self, view: View, sending: Sending) -> StreamReader:
        return ChatStream(view, sending)

    def with_results(self, view: View, texts: Mapping[int, str]) -> View:
        history = self.history(view)
        for index, text in texts.items():
            history[index] = self.rewritten(history[index], text)
        return self.with_history(view, history)

    def for_last_answer(self, view: View) -> View:
        legacy = "none" if view.body.get("functions") else None
        return self.with_fields(
            super().for_last_answer(view), {"stream_options": None, "n": None, "function_call": legacy}
        )

    def question(self, model: str, text: str, limit: int) -> View:
        return self.read({"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": limit})

    def compose(self, view: View, model: str, text: str, call: ToolCall | None, usage: Usage) -> bytes:
        message: Json = {"role": "assistant", "content": None if call else text}
        if call:
            function = {"name": call.name, "arguments": call.arguments}
            message["tool_calls"] = [{"index": 0, "id": call.id, "type": "function", "function": function}]
        finish = "tool_calls" if call else "stop"
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        counts = {"prompt_tokens": usage.input, "completion_tokens": usage.output}
        counts["total_tokens"] = usage.input + usage.output
        if not view.stream:
            choice = {"index": 0, "message": message, "finish_reason": finish}
            return encode(head | {"object": "chat.completion", "choices": [choice], "usage": counts})
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        ]
        if _wants_usage(view):
            chunks.append({"choices": [], "usage": counts})
        events = (sse.event(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks)
        return b"".join(events) + b"data: [DONE]\n\n"


def _wants_usage(view: View) -> bool:
    return bool(as_dict(view.body.get("stream_options")).get("include_usage"))


def _read_turns(messages: list[Any], media: Media) -> list[Turn]:
    # This runs over the whole history at every step, so the common shapes take no further calls.
    turns = []
    for index, message in enumerate(messages):
        if type(message) is not dict or type(name := message.get("role")) is not str:
            raise wrong_type(f"messages[{index}]", "an object with a role")
        role, text, has_media = _ROLES.get(name, "user"), message.get("content"), False
        if text is None:
            text = ""
        elif type(text) is not str:
            text, has_media = content_text(text, media, f"messages[{index}].content")
        if "cache_control" in message:
            media.cache_marks = True
        if role != "assistant":
            id = message.get("tool_call_id")
            turns.append(Turn(role, text, index, (), id if type(id) is str else "", False, has_media))
        elif type(message.get("tool_calls") or []) is list:
            turns.append(Turn(role, text, index, _read_calls(message)))
        else:
            raise wrong_type(f"messages[{index}].tool_calls", "an array")
    return turns


def _read_calls(message: Json) -> tuple[ToolCall, ...]:
    listed, calls = message.get("tool_calls"), []
    for call in listed if type(listed) is list else ():
        try:
            id, name, arguments = call["id"], call["function"]["name"], call["function"]["arguments"]
        except (KeyError, TypeError):
            id = name = arguments = None
        if type(id) is type(name) is type(arguments) is str:
            calls.append(ToolCall(id, name, arguments))
        elif type(call) is dict:
            custom = call.get("custom")
            details = as_dict(custom or call.get("function"))
            arguments = as_json_text(details.get("input" if custom else "arguments"))
            calls.append(ToolCall(as_text(call.get("id")), as_text(details.get("name")), arguments, bool(custom)))
    if not calls and (legacy := as_dict(message.get("function_call"))):
        calls.append(ToolCall("", as_text(legacy.get("name")), as_json_text(legacy.get("arguments"))))
    return tuple(calls)


def _loose_text(content: Any) -> str:
    return content if type(content) is str else "".join(as_text(part.get("text")) for part in as_dicts(content))


def _error_in(body: Json, choice: Json) -> Json | None:
    error = body.get("error") or choice.get("error") or as_dict(body.get("x_groq")).get("error")
    if not error and (choice.get("finish_reason") == "error" or body.get("object") == "error"):
        error = body if "message" in body else "The provider reported an error while generating."
    return (error if type(error) is dict else {"message": as_json_text(error)}) if error else None


class ChatStream(StreamReader):
    def __init__(self, view: View, sending: Sending) -> None:
        super().__init__()
        self._dialect = sending.dialect
        self._hide_usage = sending.ask_usage and not _wants_usage(view)
        self._choices = view.choices if sending.dialect.many_choices else 1
        self._finished_choices: set[str] = set()
        self._text: list[str] = []
        self._calls: dict[str, tuple[ToolCall, list[str]]] = {}

    def read(self, data: bytes) -> bool:
        if data.startswith(b"[DONE]"):
            self.ended = True
            self.finished = bool(self._finished_choices)  # a server may ignore `n`
            return self.finished  # after an unfinished reply, [DONE] would hide our error from the SDK
        chunk = parse_reply(data)
        if type(chunk) is not dict:
            chunk = as_dict(chunk[0]) if type(chunk) is list and chunk else {}
        choices = as_dicts(chunk.get("choices"))
        for choice in choices:
            self._read_choice(choice)
        usage = chunk.get("usage") or ("x_groq" in chunk and as_dict(chunk["x_groq"]).get("usage"))
        if usage and (counted := read_usage(usage, self._dialect)):
            counted.tier = as_text(chunk.get("service_tier"))
            self.partial.usage = counted
            self.usage_is_final = self.finished or not choices
        if b"error" in data:
            self.partial.error = _error_in(chunk, choices[0] if choices else {})
        return not (usage and self._hide_usage and not choices)

    def _read_choice(self, choice: Json) -> None:
        first = not choice.get("index")
        delta = as_dict(choice.get("delta")) or {"content": choice.get("text")}
        if content := delta.get("content"):
            text = _loose_text(content)
            self.saw(text, prose=first)
            if first:
                self._text.append(text)
        if len(delta) > 1 or not content:
            # Some servers send the same reasoning under both of its names.
            if (
                aside := delta.get("reasoning")
                or delta.get("reasoning_content")
                or delta.get("refusal")
                or delta.get("audio")
            ):
                self.saw(as_text(aside), prose=first)
            legacy = delta.get("function_call")
            for piece in as_dicts(delta.get("tool_calls")) or ([{"function": legacy}] if legacy else ()):
                self._read_call(piece, first)
        if (reason := choice.get("finish_reason")) and reason != "error":
            self.started = True
            self.partial.truncated |= reason == "length"
            self._finished_choices.add(str(choice.get("index")))
            self.finished = len(self._finished_choices) >= self._choices

    def _read_call(self, piece: Json, first: bool) -> None:
        custom = piece.get("custom")
        details = as_dict(custom or piece.get("function"))
        arguments = as_json_text(details.get("input" if custom else "arguments"))
        self.saw(arguments, prose=False)
        if not first:
            return
        # Gemini leaves the index out; then an id starts a new call and anything else continues the last.
        key = str(
            piece["index"] if piece.get("index") is not None else piece.get("id") or next(reversed(self._calls), 0)
        )
        call, parts = self._calls.setdefault(key, (ToolCall("", "", "", bool(custom)), []))
        call.id = call.id or as_text(piece.get("id"))
        call.name = call.name or as_text(details.get("name"))
        parts.append(arguments)

    def reply(self) -> Reply:
        self.partial.text = "".join(self._text)
        self.partial.calls = tuple(
            ToolCall(call.id, call.name, "".join(parts), call.freeform) for call, parts in self._calls.values()
        )
        return self.partial


CHAT = Chat()
