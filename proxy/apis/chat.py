"""OpenAI Chat Completions."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from proxy.apis import sse
from proxy.apis.api import ConversationApi, Sending, StreamReader, messages_of, read_content
from proxy.apis.chat_dialects import adapt_to_dialect
from proxy.apis.fields import model_name, optional, whole_number, wrong_type
from proxy.apis.history import History
from proxy.apis.openai_usage import always_searches, read_usage, usage_in
from proxy.apis.request import Body, Request
from proxy.core.chat import NO_MEDIA, ONE_SEARCH, Reply, Role, ToolCall, Turn, Usage
from proxy.core.dialects import Dialect
from proxy.core.json import Json, as_dict, as_dicts, as_json_text, as_text, encode, parse_reply

LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
_ROLES: dict[str, Role] = {
    "system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool",
    "function": "tool",
}  # fmt: skip


class Chat(ConversationApi):
    name = "chat"
    path = "/chat/completions"
    prompt_fields = ("tools", "functions", "response_format", "documents")
    history_field = "messages"

    def read(self, body: Body) -> Request:
        fields = body.fields
        model, history = model_name(fields), History(messages_of(body), _read_turns)
        limits = [limit for name in LIMIT_FIELDS if (limit := whole_number(fields, name, 1))]
        optional(fields, "stream_options", dict)
        tools: dict[str, Any] = {}
        for tool in as_dicts(optional(fields, "tools", list)) + as_dicts(optional(fields, "functions", list)):
            definition = as_dict(tool.get("function") or tool.get("custom") or tool)
            tools[as_text(definition.get("name"))] = definition.get("parameters")
        return Request(
            self, body, history, model, bool(optional(fields, "stream", bool)), tools,
            builtin_tools="" in tools,
            limit=min(limits, default=None),
            choices=whole_number(fields, "n", 1) or 1,
            structured=as_dict(fields.get("response_format")).get("type", "text") != "text"
            or type(fields.get("tool_choice") or fields.get("function_call")) is dict,
            tool_required=fields.get("tool_choice") == "required",
            tier=as_text(fields.get("service_tier")),
            speaks="audio" in (optional(fields, "modalities", list) or ()),
            session=as_text(fields.get("session_id") or fields.get("litellm_session_id")),
            paid_tools=ONE_SEARCH,
            most_tool_calls=int(always_searches(model)),
        )  # fmt: skip

    def changes(self, request: Request, sending: Sending) -> Json:
        body, dialect = request.body.fields, sending.dialect
        changes = adapt_to_dialect(body, request.history.values(), dialect) if sending.foreign else {}
        limit = sending.limit or request.limit
        if limit is not None and not sending.verbatim:
            given = [name for name in LIMIT_FIELDS if body.get(name) is not None]
            kept = given if dialect.honours_both_limits and len(given) == 1 else [sending.limit_field]
            changes |= dict.fromkeys(given) | dict.fromkeys(kept, limit)
        if request.stream and sending.ask_usage:
            changes["stream_options"] = as_dict(body.get("stream_options")) | {"include_usage": True}
        return changes

    def read_reply(self, body: Json, dialect: Dialect) -> Reply:
        choices = as_dicts(body.get("choices"))
        first = choices[0] if choices else {}
        message = as_dict(first.get("message"))
        usage = read_usage(body, dialect)
        return Reply(
            _loose_text(message.get("content")), _read_calls(message), usage, 0 if usage else len(encode(choices)),
            truncated=first.get("finish_reason") == "length", error=_error_in(body, first),
        )  # fmt: skip

    def stream_reader(self, request: Request, sending: Sending) -> StreamReader:
        return ChatStream(request, sending)

    def with_results(self, request: Request, texts: Mapping[int, str]) -> Request:
        history = request.history.values()
        for index, text in texts.items():
            history[index] = self.rewritten(history[index], text)
        return self.with_history(request, history)

    def for_last_answer(self, request: Request) -> Request:
        legacy = "none" if request.body.fields.get("functions") else None
        return self.with_fields(
            super().for_last_answer(request), {"stream_options": None, "n": None, "function_call": legacy}
        )

    def compose(self, request: Request, model: str, reply: Reply, usage: Usage) -> bytes:
        text, call = reply.text, next(iter(reply.calls), None)
        message: Json = {"role": "assistant", "content": None if call else text}
        if call:
            function = {"name": call.name, "arguments": call.arguments}
            message["tool_calls"] = [{"index": 0, "id": call.id, "type": "function", "function": function}]
        finish = "tool_calls" if call else "stop"
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        counts = {"prompt_tokens": usage.input, "completion_tokens": usage.output}
        counts["total_tokens"] = usage.input + usage.output
        if not request.stream:
            choice = {"index": 0, "message": message, "finish_reason": finish}
            return encode(head | {"object": "chat.completion", "choices": [choice], "usage": counts})
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        ]
        if _wants_usage(request):
            chunks.append({"choices": [], "usage": counts})
        events = (sse.event(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks)
        return b"".join(events) + b"data: [DONE]\n\n"


def _wants_usage(request: Request) -> bool:
    return bool(as_dict(request.body.fields.get("stream_options")).get("include_usage"))


def _read_turns(messages: list[Any], first: int) -> list[Turn]:
    turns = []
    for index, message in enumerate(messages, first):
        if type(message) is not dict or type(name := message.get("role")) is not str:
            raise wrong_type(f"messages[{index}]", "an object with a role")
        role, text, media = _ROLES.get(name, "user"), message.get("content"), NO_MEDIA
        if text is not None and type(text) is not str:
            text, media = read_content(text, f"messages[{index}].content")
        if role != "assistant":
            turns.append(Turn(role, text or "", index, (), as_text(message.get("tool_call_id")), False, media))
        elif type(message.get("tool_calls") or []) is list:
            turns.append(Turn(role, text or "", index, _read_calls(message), "", False, media))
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
    def __init__(self, request: Request, sending: Sending) -> None:
        super().__init__()
        self._dialect = sending.dialect
        self._hide_usage = sending.ask_usage and not _wants_usage(request)
        self._choices = request.choices if sending.dialect.many_choices else 1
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
        usage = usage_in(chunk) if b'"usage"' in data else None
        if usage and (counted := read_usage(chunk, self._dialect)):
            self.usage = counted
            self.usage_is_final = self.finished or not choices
        if b"error" in data:
            self.error = _error_in(chunk, choices[0] if choices else {})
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
                unshown := delta.get("reasoning")
                or delta.get("reasoning_content")
                or delta.get("refusal")
                or delta.get("audio")
            ):
                self.saw(as_text(unshown), prose=first)
            legacy = delta.get("function_call")
            for piece in as_dicts(delta.get("tool_calls")) or ([{"function": legacy}] if legacy else ()):
                self._read_call(piece, first)
        if (reason := choice.get("finish_reason")) and reason != "error":
            self.started = True
            self.truncated |= reason == "length"
            self._finished_choices.add(str(choice.get("index")))
            self.finished = len(self._finished_choices) >= self._choices

    def _read_call(self, piece: Json, first: bool) -> None:
        custom = piece.get("custom")
        details = as_dict(custom or piece.get("function"))
        arguments = as_json_text(details.get("input" if custom else "arguments"))
        if not first:
            return self.saw(arguments, prose=False)
        self.saw_arguments(arguments)
        # Gemini leaves the index out; then an id starts a new call and anything else continues the last.
        key = str(
            piece["index"] if piece.get("index") is not None else piece.get("id") or next(reversed(self._calls), 0)
        )
        call, parts = self._calls.get(key) or (ToolCall("", "", "", bool(custom)), [])
        if not (call.id and call.name):
            call = replace(call, id=call.id or as_text(piece.get("id")), name=call.name or as_text(details.get("name")))
            self._calls[key] = call, parts
            self.call_count = len(self._calls)
        parts.append(arguments)

    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(replace(call, arguments="".join(parts)) for call, parts in self._calls.values())

    def written(self) -> Reply:
        return Reply("".join(self._text), self.calls())


CHAT = Chat()
