"""What each wire API provides, and the parts that they share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from proxy.apis.body import as_dict, as_dicts, as_text, encode, wrong_type
from proxy.apis.view import Json, Media, Reply, ToolCall, View
from proxy.pricing.rates import Usage
from proxy.upstream.dialects import Dialect

# Clients move these marks forward at every step; the text under them is unchanged.
_CACHE_MARK = re.compile(rb',"(?:cache_control|prompt_cache_breakpoint)":(?:\{[^{}]{0,80}\}|true)')
_TEXT_PARTS = ("text", "input_text", "output_text")


class Sending(Struct):
    """How one attempt differs from the request as read."""

    model: str
    dialect: Dialect
    limit: int | None  # None: add no limit, and keep the caller's
    limit_field: str
    ask_usage: bool
    foreign: bool = False  # the history was written for another provider
    verbatim: bool = False  # shadow mode: don't even move the caller's limit


class StreamReader(ABC):
    """Follows a reply as it streams."""

    def __init__(self) -> None:
        self.started = False  # some content has arrived
        self.finished = False  # the model has stopped
        self.ended = False  # and nothing more will come
        self.usage_is_final = False  # some providers also send running totals
        self.prose: list[str] = []  # text and reasoning, in order
        self.moves = 0  # events that show life, as keep-alive filler does not
        self.partial = Reply()

    @abstractmethod
    def read(self, data: bytes) -> bool:
        """Takes one event's data; False if the client must not see this event."""

    @abstractmethod
    def reply(self) -> Reply: ...

    def saw(self, piece: str, *, prose: bool = True) -> None:
        self.started = True
        self.partial.pieces += bool(piece)
        self.moves += 1
        self.partial.output_bytes += len(piece) if piece.isascii() else len(piece.encode())
        if prose:
            self.prose.append(piece)


class Api(ABC):
    name: str  # as in `upstreams.*.apis`
    path: str
    prompt_fields: tuple[str, ...]  # those that become input tokens, the growing one last
    takes_batches = False  # many prompts in one request, so the window bounds only each of them

    @abstractmethod
    def read(self, body: Json, raw: bytes | None = None) -> View: ...

    @abstractmethod
    def changes(self, view: View, sending: Sending) -> Json:
        """Top-level fields to set for this attempt; None removes one."""

    @abstractmethod
    def read_reply(self, body: Json, dialect: Dialect) -> Reply: ...

    @abstractmethod
    def stream_reader(self, view: View, sending: Sending) -> StreamReader: ...

    def ceiling(self, dialect: Dialect) -> int | None:
        """The output of a call without a limit, where the API itself bounds it."""
        return None

    def error_body(self, status: int, code: str, message: str) -> Json:
        kind = "invalid_request_error" if status < 500 and status != 429 else "server_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def error_event(self, code: str, message: str) -> bytes:
        return b"data: " + encode(self.error_body(500, code, message)) + b"\n\n"

    def prompt(self, view: View) -> bytes:
        """Everything that becomes input, in an order that later steps extend."""
        prompt = encode([view.body.get(name) for name in self.prompt_fields])
        return _CACHE_MARK.sub(b"", prompt) if view.media.cache_marks else prompt

    def wire_bytes(self, view: View, sending: Sending) -> bytes:
        body = view.body
        changes = {"model": sending.model} | self.changes(view, sending)
        changes = {key: new for key, new in changes.items() if new != body.get(key) or (new is None and key in body)}
        if view.raw is not None and not changes:
            return view.raw
        if view.raw is not None and changes.keys().isdisjoint(body):
            return b"".join((memoryview(view.raw)[: view.raw.rindex(b"}")], b",", encode(changes)[1:]))
        return encode(
            {key: value for key, value in (body | changes).items() if value is not None or key not in changes}
        )


class ConversationApi(Api):
    """An API with a history, which guards may edit. Each edit gives a new view."""

    history_field: str
    text_part = "text"

    @abstractmethod
    def compose(self, view: View, model: str, text: str, call: ToolCall | None, usage: Usage) -> bytes:
        """A whole reply of our own, streamed if the request was."""

    @abstractmethod
    def with_results(self, view: View, texts: Mapping[int, str]) -> View:
        """Replaces the text of tool or user turns, by their index."""

    def history(self, view: View) -> list[Json]:
        return list(view.body[self.history_field])

    def with_history(self, view: View, history: list[Json]) -> View:
        return self.with_fields(view, {self.history_field: history})

    def with_fields(self, view: View, fields: Json) -> View:
        body = view.body | fields
        return self.read({key: value for key, value in body.items() if value is not None or key not in fields})

    def with_note(self, view: View, note: str) -> View:
        """Inside the last turn, since some providers refuse a user turn straight after a tool result."""
        history = self.history(view)
        if (
            history
            and view.turns
            and view.turns[-1].role in ("user", "tool")
            and view.turns[-1].item == len(history) - 1
        ):
            history[-1] = self.extended(history[-1], note)
        else:
            history.append({"role": "user", "content": note})
        return self.with_history(view, history)

    def without_turns(self, view: View, start: int, end: int, digest: str) -> View:
        """Drops turns[start:end] but for system turns, and adds the digest to the turn before them."""
        history = self.history(view)
        head = history[: view.turns[start].item]
        if head and head[-1].get("role") == "user":
            head[-1] = self.extended(head[-1], digest)
        else:
            head.append({"role": "user", "content": digest})
        standing_orders = [history[turn.item] for turn in view.turns[start:end] if turn.role == "system"]
        return self.with_history(view, head + standing_orders + history[view.turns[end].item :])

    def with_temperature(self, view: View, temperature: float) -> View:
        """Only where the caller sets a lower one: models that take none refuse the field."""
        current = view.body.get("temperature")
        lower = isinstance(current, int | float) and current < temperature
        return self.with_fields(view, {"temperature": temperature}) if lower else view

    def for_last_answer(self, view: View) -> View:
        """Not streamed, and with tools off. They stay listed, as the history may call them."""
        return self.with_fields(view, {"stream": None, "tool_choice": "none" if view.body.get("tools") else None})

    @abstractmethod
    def question(self, model: str, text: str, limit: int) -> View:
        """A request of our own."""

    def extended(self, item: Json, text: str, key: str = "content") -> Json:
        content = item.get(key) or ""
        if isinstance(content, list):
            return item | {key: [*content, {"type": self.text_part, "text": text}]}
        return item | {key: f"{content}\n\n{text}"}

    def rewritten(self, item: Json, text: str, key: str = "content") -> Json:
        content = item.get(key)
        if not isinstance(content, list):
            return item | {key: text}
        texts = [part for part in content if part.get("type") in _TEXT_PARTS]
        others = [part for part in content if part.get("type") not in _TEXT_PARTS]
        return item | {key: [(texts[-1] if texts else {"type": self.text_part}) | {"text": text}, *others]}


def asks_long_cache(body: Json, raw: bytes | None, media: Media) -> bool:
    """Whether any part may ask for the dearer, long-lived kind of cache write."""
    may_ask = media.cache_marks or any("cache" in key and key != "prompt_cache_key" for key in body)
    if not (may_ask or any("cache_control" in tool for tool in as_dicts(body.get("tools")))):
        return False
    raw = raw or encode(body)
    return b'"1h"' in raw or b'"12h"' in raw


def content_text(content: Any, media: Media, where: str) -> tuple[str, bool]:
    """The text of a string or a list of parts, in any API's spelling, and whether it had media. Counts the media."""
    if content is None or type(content) is str:
        return content or "", False
    if type(content) is not list or any(type(part) is not dict for part in content):
        raise wrong_type(where, "a string or an array of content parts")
    texts, has_media = [], False
    for part in content:
        media.cache_marks |= "cache_control" in part or "prompt_cache_breakpoint" in part
        if part.get("type") in _TEXT_PARTS:
            if type(part.get("text")) is not str:
                raise wrong_type(f"{where}[].text", "a string")
            texts.append(part["text"])
        else:
            has_media |= count_media(part, media)
    return "\n".join(texts), has_media


def count_media(part: Json, media: Media) -> bool:
    source = as_dict(part.get("source"))
    match part.get("type"):
        case "image_url" | "input_image" | "computer_screenshot":
            image = part.get("image_url")
            media.add_image(as_text(image) or as_dict(image).get("url"))
        case "image":
            media.add_image(source.get("data"))
        case "input_audio":
            media.add_audio(as_dict(part.get("input_audio")).get("data"))
        case "document" if source.get("type") == "text":
            pass
        case "file" | "input_file" | "document" | "video_url" | "input_video" | "audio_url" | "container_upload":
            media.add_document(
                source.get("data") or part.get("file_data") or as_dict(part.get("file")).get("file_data")
            )
        case _:
            return False
    return True
