"""OpenAI Responses."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

from proxy.apis import sse
from proxy.apis.api import ConversationApi, Sending, StreamReader, asks_long_cache, content_text, count_media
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
from proxy.apis.openai_usage import read_usage
from proxy.apis.view import Json, Media, Reply, ToolCall, Turn, View
from proxy.pricing.rates import Usage
from proxy.upstream.dialects import Dialect

_NO_BACKGROUND = "loopfuse can't meter background responses. Send the call without 'background'."
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class Responses(ConversationApi):
    name = "responses"
    path = "/responses"
    prompt_fields = ("tools", "text", "prompt", "instructions", "input")
    history_field = "input"
    text_part = "input_text"

    def read(self, body: Json, raw: bytes | None = None) -> View:
        model, media = model_name(body), Media()
        items = _items(body)
        turns = [Turn("system", text)] if (text := optional(body, "instructions", str)) else []
        turns += _read_turns(items, media)
        conversation = as_text(body.get("conversation")) or as_text(as_dict(body.get("conversation")).get("id"))
        references = [as_text(item.get("id")) for item in items if _is_reference(item)]
        references += filter(None, [optional(body, "previous_response_id", str), conversation])
        listed = as_dicts(optional(body, "tools", list))
        tools = {as_text(tool.get("name")) or as_text(tool.get("type")): tool.get("parameters") for tool in listed}
        return View(
            self, body, raw, model, bool(optional(body, "stream", bool)), turns, media, tools,
            builtin_tools=any(tool.get("type") not in ("function", "custom") for tool in listed),
            limit=whole_number(body, "max_output_tokens", 1),
            least_limit=16,
            structured=as_dict(as_dict(body.get("text")).get("format")).get("type", "text") != "text"
            or type(body.get("tool_choice")) is dict,
            tool_required=body.get("tool_choice") == "required",
            tier=as_text(body.get("service_tier")),
            long_cache=asks_long_cache(body, raw, media),
            session=conversation,
            references=tuple(references),
            stored_prompt=as_text(as_dict(body.get("prompt")).get("id")),
            unmetered=_NO_BACKGROUND if optional(body, "background", bool) else "",
            stored_conversation=bool(conversation),
        )  # fmt: skip

    def changes(self, view: View, sending: Sending) -> Json:
        changes: Json = {"max_output_tokens": sending.limit} if sending.limit else {}
        if sending.foreign and not view.references and type(view.body.get("input")) is list:
            # Reasoning items and item ids mean something only to the provider that issued them.
            portable = (item for item in view.body["input"] if item.get("type") != "reasoning")
            changes["input"] = [{key: value for key, value in item.items() if key != "id"} for item in portable]
        return changes

    def read_reply(self, body: Json, dialect: Dialect) -> Reply:
        return _read_response(body, dialect)

    def stream_reader(self, view: View, sending: Sending) -> StreamReader:
        return ResponsesStream(sending.dialect)

    def error_event(self, code: str, message: str) -> bytes:
        # The API's own error event is flat, and the OpenAI SDK raises only on a top-level `error`: give both.
        flat = {"type": "error", "code": code, "message": message, "param": None, "sequence_number": 0}
        return sse.event(flat | self.error_body(500, code, message), "error")

    def history(self, view: View) -> list[Json]:
        return list(_items(view.body))

    def extended(self, item: Json, text: str, key: str = "content") -> Json:
        return super().extended(item, text, _text_key(item))

    def with_note(self, view: View, note: str) -> View:
        history = self.history(view)
        if history and isinstance(history[-1].get("output"), dict):  # a screenshot, which can hold no text
            return self.with_history(view, [*history, {"role": "user", "content": note}])
        return super().with_note(view, note)

    def with_results(self, view: View, texts: Mapping[int, str]) -> View:
        history = self.history(view)
        for index, text in texts.items():
            item = history[place := view.turns[index].item]
            if item.get("type", "message") in ("message", "function_call_output", "custom_tool_call_output"):
                history[place] = self.rewritten(item, text, _text_key(item))
        return self.with_history(view, history)

    def for_last_answer(self, view: View) -> View:
        return self.with_fields(super().for_last_answer(view), {"stream_options": None})

    def question(self, model: str, text: str, limit: int) -> View:
        return self.read({"model": model, "input": text, "max_output_tokens": limit, "store": False})

    def compose(self, view: View, model: str, text: str, call: ToolCall | None, usage: Usage) -> bytes:
        part = {"type": "output_text", "text": text, "annotations": []}
        item: Json = {"type": "message", "id": f"msg_{secrets.token_hex(12)}", "role": "assistant", "content": [part]}
        if call:
            item = {"type": "function_call", "id": f"fc_{secrets.token_hex(12)}", "call_id": call.id}
            item |= {"name": call.name, "arguments": call.arguments}
        item["status"] = "completed"
        response = {
            "id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time()), "model": model,
            "status": "completed", "output": [item], "parallel_tool_calls": True, "tool_choice": "auto", "tools": [],
            "usage": {
                "input_tokens": usage.input, "output_tokens": usage.output, "total_tokens": usage.input + usage.output,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write},
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            },
        }  # fmt: skip
        if not view.stream:
            return encode(response)
        place = {"item_id": item["id"], "output_index": 0}
        unwritten: Json = {"arguments": ""} if call else {"content": []}
        events: list[tuple[str, Json]] = [
            ("created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}),
            ("output_item.added", {"output_index": 0, "item": item | unwritten}),
        ]
        if call:
            events.append(("function_call_arguments.delta", place | {"delta": call.arguments}))
            events.append(("function_call_arguments.done", place | {"name": call.name, "arguments": call.arguments}))
        else:
            place |= {"content_index": 0}
            events.append(("content_part.added", place | {"part": part | {"text": ""}}))
            events.append(("output_text.delta", place | {"delta": text, "logprobs": []}))
            events.append(("output_text.done", place | {"text": text, "logprobs": []}))
            events.append(("content_part.done", place | {"part": part}))
        events += [("output_item.done", {"output_index": 0, "item": item}), ("completed", {"response": response})]
        return b"".join(
            sse.event({"type": f"response.{name}", "sequence_number": number} | data, f"response.{name}")
            for number, (name, data) in enumerate(events)
        )


def _items(body: Json) -> list[Json]:
    items = body.get("input")
    if items is None or type(items) is str:
        return [] if items is None else [{"role": "user", "content": items}]
    if type(items) is not list or any(type(item) is not dict for item in items):
        raise wrong_type("input", "a string or an array of items")
    return items


def _is_reference(item: Json) -> bool:
    kind = item.get("type")
    if kind == "reasoning":
        return bool(item.get("id")) and not item.get("encrypted_content")
    return kind == "item_reference" or (kind is None and "role" not in item and "id" in item)


def _text_key(item: Json) -> str:
    return "output" if "output" in item else "content"


def _read_call(item: Json) -> ToolCall | None:
    kind = as_text(item.get("type"))
    if not kind.endswith("_call") or "call_id" not in item:  # without a call id, the provider ran it itself
        return None
    arguments: Any = next((item[key] for key in ("arguments", "input", "action", "operation") if key in item), None)
    name = as_text(item.get("name")) or kind.removesuffix("_call")
    return ToolCall(as_text(item["call_id"]), name, as_json_text(arguments), kind != "function_call")


def _read_turns(items: list[Json], media: Media) -> list[Turn]:
    """One reply is several items here: reasoning, text and calls. They make one assistant turn."""
    turns: list[Turn] = []
    calls: dict[int, list[ToolCall]] = {}  # by turn
    for index, item in enumerate(items):
        role, output = item.get("role"), item.get("output")
        if as_text(item.get("type")).endswith("_output"):
            if type(output) is dict:
                text, has_media = "", count_media(output, media)
            else:
                text, has_media = content_text(output, media, f"input[{index}].output")
                text = text or ("" if has_media or not output else as_json_text(output))
            turns.append(Turn("tool", text, index, call_id=as_text(item.get("call_id")), has_media=has_media))
        elif role in ("user", "system", "developer"):
            text, has_media = content_text(item.get("content"), media, f"input[{index}].content")
            turns.append(Turn("user" if role == "user" else "system", text, index, has_media=has_media))
        else:
            if not turns or turns[-1].role != "assistant" or (role and turns[-1].text):
                turns.append(Turn("assistant", "", index))
            if role:
                turns[-1].text = content_text(item.get("content"), media, f"input[{index}].content")[0]
            elif call := _read_call(item):
                calls.setdefault(len(turns) - 1, []).append(call)
    for index, made in calls.items():
        turns[index].calls = tuple(made)
    return turns


def _read_response(body: Json, dialect: Dialect) -> Reply:
    output = as_dicts(body.get("output"))
    parts = [part for item in output if item.get("type") == "message" for part in as_dicts(item.get("content"))]
    reply = Reply(
        "".join(as_text(part.get("text")) for part in parts),
        tuple(filter(None, map(_read_call, output))),
        read_usage(body.get("usage"), dialect, "input", "output"),
        truncated=body.get("status") == "incomplete",
        references=tuple(filter(None, (as_text(item.get("id")) for item in [*output, body]))),
        error=as_dict(body.get("error")) or None,
    )
    if reply.usage:
        reply.usage.tier = as_text(body.get("service_tier"))
        reply.usage.searches = sum(item.get("type") == "web_search_call" for item in output)
    else:
        reply.output_bytes = len(encode(output))
    return reply


class ResponsesStream(StreamReader):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__()
        self._dialect = dialect
        self._items: list[Json] = []

    def read(self, data: bytes) -> bool:
        event = as_dict(parse_reply(data))
        kind = as_text(event.get("type"))
        self.moves += kind.startswith("response.") and kind not in ("response.in_progress", "response.queued")
        if kind.endswith(".delta"):
            self.saw(as_text(event.get("delta")), prose="_text." in kind)
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self.started = True
            self._items += [as_dict(event.get("item"))] if kind.endswith("done") else []
        elif kind in _ENDINGS:
            response, seen = as_dict(event.get("response")), self.partial
            self.partial = _read_response(response | {"output": response.get("output") or self._items}, self._dialect)
            self.partial.output_bytes, self.partial.pieces = seen.output_bytes, seen.pieces
            self.usage_is_final = self.ended = True
            if kind == "response.failed":
                self.partial.error = self.partial.error or {"message": "The response failed."}
            else:
                self.started = self.finished = True
        elif kind == "error" or event.get("error"):
            self.partial.error = as_dict(event.get("error")) or event
        return True

    def reply(self) -> Reply:
        return self.partial


RESPONSES = Responses()
