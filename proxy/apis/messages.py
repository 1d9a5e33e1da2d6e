"""Anthropic Messages."""

import secrets
from collections.abc import Mapping
from typing import Any

from proxy.apis import sse
from proxy.apis.api import ConversationApi, Sending, StreamReader, asks_long_cache, content_text
from proxy.apis.body import (
    as_count,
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
from proxy.apis.view import Json, Media, Reply, ToolCall, Turn, View
from proxy.pricing.rates import Usage
from proxy.upstream.dialects import Dialect

_LEAST_THINKING_BUDGET = 1024
_ERROR_TYPES = {
    401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large",
    429: "rate_limit_error", 529: "overloaded_error",
}  # fmt: skip


class Messages(ConversationApi):
    name = "messages"
    path = "/messages"
    prompt_fields = ("tools", "output_config", "output_format", "system", "messages")
    history_field = "messages"

    def read(self, body: Json, raw: bytes | None = None) -> View:
        model, messages, media = model_name(body), body.get("messages"), Media()
        if type(messages) is not list or not messages:
            raise wrong_type("messages", "an array of at least one message")
        limit = whole_number(body, "max_tokens")
        if limit is None:
            raise wrong_type("max_tokens", "given, as a whole number")
        system = content_text(body.get("system"), media, "system")[0]
        turns = [Turn("system", system)] if system else []
        for index, message in enumerate(messages):
            turns += _read_message(message, index, media)
        listed = as_dicts(optional(body, "tools", list))
        thinks = as_dict(body.get("thinking")).get("type") == "enabled"
        return View(
            self, body, raw, model, bool(optional(body, "stream", bool)), turns, media,
            {as_text(tool.get("name")): tool.get("input_schema") for tool in listed},
            builtin_tools=any("input_schema" not in tool for tool in listed),
            limit=limit,
            least_limit=_LEAST_THINKING_BUDGET + 1 if thinks else 1,
            structured=bool(as_dict(body.get("output_config")).get("format") or body.get("output_format"))
            or as_dict(body.get("tool_choice")).get("type") == "tool",
            tool_required=as_dict(body.get("tool_choice")).get("type") == "any",
            tier=as_text(body.get("speed")),
            long_cache=asks_long_cache(body, raw, media),
        )  # fmt: skip

    def changes(self, view: View, sending: Sending) -> Json:
        if not sending.limit:
            return {}
        changes: Json = {"max_tokens": sending.limit}
        thinking = as_dict(view.body.get("thinking"))
        if as_count(thinking.get("budget_tokens")) >= sending.limit:
            changes["thinking"] = thinking | {"budget_tokens": max(_LEAST_THINKING_BUDGET, sending.limit * 3 // 4)}
        return changes

    def read_reply(self, body: Json, dialect: Dialect) -> Reply:
        blocks = as_dicts(body.get("content"))
        reply = Reply(
            "".join(as_text(block.get("text")) for block in blocks if block.get("type") == "text"),
            _read_calls(blocks),
            _read_usage(as_dict(body.get("usage"))),
            truncated=body.get("stop_reason") in ("max_tokens", "pause_turn"),
            error=as_dict(body.get("error")) or None,
        )
        reply.output_bytes = 0 if reply.usage else len(encode(blocks))
        return reply

    def stream_reader(self, view: View, sending: Sending) -> StreamReader:
        return MessagesStream()

    def error_body(self, status: int, code: str, message: str) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": message, "code": code}}

    def error_event(self, code: str, message: str) -> bytes:
        return sse.event(self.error_body(500, code, message), "error")

    def with_results(self, view: View, texts: Mapping[int, str]) -> View:
        history = self.history(view)
        for index, text in texts.items():
            turn = view.turns[index]
            message = history[turn.item]
            if turn.role == "user":
                history[turn.item] = self.rewritten(message, text)
            else:
                blocks = message["content"]
                blocks = [self.rewritten(b, text) if b.get("tool_use_id") == turn.call_id else b for b in blocks]
                history[turn.item] = message | {"content": blocks}
        return self.with_history(view, history)

    def rewritten(self, item: Json, text: str, key: str = "content") -> Json:
        item = super().rewritten(item, text, key)
        if isinstance(item[key], list):  # tool results must lead their turn
            item[key].sort(key=lambda block: block.get("type") != "tool_result")
        return item

    def for_last_answer(self, view: View) -> View:
        return self.with_fields(view, {"stream": None, "tool_choice": {"type": "none"} if view.tools else None})

    def with_temperature(self, view: View, temperature: float) -> View:
        return super().with_temperature(view, min(1, temperature))

    def question(self, model: str, text: str, limit: int) -> View:
        return self.read({"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": limit})

    def compose(self, view: View, model: str, text: str, call: ToolCall | None, usage: Usage) -> bytes:
        block: Json = {"type": "text", "text": text}
        opening, delta = block | {"text": ""}, {"type": "text_delta", "text": text}
        if call:
            block = {
                "type": "tool_use",
                "id": call.id,
                "name": call.name,
                "input": parse_reply(call.arguments.encode()),
            }
            opening, delta = block | {"input": {}}, {"type": "input_json_delta", "partial_json": call.arguments}
        ending = {"stop_reason": "tool_use" if call else "end_turn", "stop_sequence": None}
        counts = {"input_tokens": usage.input, "output_tokens": usage.output}
        message = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        if not view.stream:
            return encode(message | {"content": [block], "usage": counts} | ending)
        events: list[Json] = [
            {"type": "message_start", "message": message | {"content": [], "stop_reason": None, "usage": counts}},
            {"type": "content_block_start", "index": 0, "content_block": opening},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": ending, "usage": counts},
            {"type": "message_stop"},
        ]
        return b"".join(sse.event(event, event["type"]) for event in events)


def _read_message(message: Any, index: int, media: Media) -> list[Turn]:
    if type(message) is not dict or message.get("role") not in ("user", "assistant", "system"):
        raise wrong_type(f"messages[{index}]", "an object whose role is user, assistant or system")
    where, role, content = f"messages[{index}].content", message["role"], message.get("content")
    text, has_media = content_text(content, media, where)
    blocks = as_dicts(content)
    if role != "user":
        return [Turn(role, text, index, _read_calls(blocks))]
    turns = []
    for block in blocks:
        if block.get("type") == "tool_result":
            result, shows = content_text(block.get("content"), media, f"{where}[].content")
            failed = bool(block.get("is_error")) or block.get("status") == "failed"
            turns.append(Turn("tool", result, index, (), as_text(block.get("tool_use_id")), failed, shows))
    return [*turns, Turn("user", text, index, has_media=has_media)] if text or has_media or not turns else turns


def _read_calls(blocks: list[Json]) -> tuple[ToolCall, ...]:
    return tuple(
        ToolCall(as_text(block.get("id")), as_text(block.get("name")), as_json_text(block.get("input")))
        for block in blocks
        if block.get("type") == "tool_use"
    )


def _read_usage(usage: Json) -> Usage | None:
    """Cache tokens are counted beside the input here, not inside it; compaction is counted beside both."""
    parts = [usage, *(part for part in as_dicts(usage.get("iterations")) if part.get("type") == "compaction")]
    result = Usage(tier=as_text(usage.get("speed")))
    for part in parts:
        read, written = as_count(part.get("cache_read_input_tokens")), as_count(part.get("cache_creation_input_tokens"))
        result.input += as_count(part.get("input_tokens")) + read + written
        result.output += as_count(part.get("output_tokens"))
        result.cached += read
        result.cache_write += written
        result.cache_write_long += as_count(as_dict(part.get("cache_creation")).get("ephemeral_1h_input_tokens"))
    result.reasoning = min(result.output, as_count(as_dict(usage.get("output_tokens_details")).get("thinking_tokens")))
    result.searches = as_count(as_dict(usage.get("server_tool_use")).get("web_search_requests"))
    return result if result.input or result.output else None


class MessagesStream(StreamReader):
    def __init__(self) -> None:
        super().__init__()
        self._usage: Json = {}
        self._text: list[str] = []
        self._calls: list[tuple[ToolCall, list[str]]] = []
        self._in_call = False

    def read(self, data: bytes) -> bool:
        event = as_dict(parse_reply(data))
        delta = as_dict(event.get("delta"))
        self.moves += event.get("type") != "ping"
        match event.get("type"):
            case "content_block_delta":
                piece = as_text(delta.get("text") or delta.get("thinking") or delta.get("partial_json"))
                self.saw(piece, prose="partial_json" not in delta)
                if "text" in delta:
                    self._text.append(piece)
                elif self._in_call:
                    self._calls[-1][1].append(piece)
            case "content_block_start":
                calls = _read_calls([as_dict(event.get("content_block"))])
                self._calls += [(call, []) for call in calls]
                self._in_call = bool(calls)
                self.started |= self._in_call
            case "message_start":
                self._count(as_dict(event.get("message")))
            case "message_delta":
                self._count(event)
                if delta.get("stop_reason"):
                    self.started = self.finished = self.usage_is_final = True
                    self.partial.truncated = delta["stop_reason"] in ("max_tokens", "pause_turn")
            case "message_stop":
                self.ended = True
                return self.finished
            case "error":
                self.partial.error = as_dict(event.get("error")) or {"message": "The stream failed."}
        return True

    def _count(self, holder: Json) -> None:
        self._usage |= {key: value for key, value in as_dict(holder.get("usage")).items() if value is not None}
        self.partial.usage = _read_usage(self._usage)

    def reply(self) -> Reply:
        self.partial.text = "".join(self._text)
        self.partial.calls = tuple(
            ToolCall(call.id, call.name, "".join(parts) or call.arguments) for call, parts in self._calls
        )
        return self.partial


MESSAGES = Messages()
