"""The most that a request's input can be: what the provider has counted, and one token for each new byte."""

import re
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple
from zlib import crc32

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from proxy.apis.history import History
from proxy.apis.request import Request
from proxy.core.chat import Attachment, Reply
from proxy.core.json import encode
from proxy.policy.models import Deployment
from proxy.runs.state import Counted, PromptState

# What providers add around a prompt. A turn's own JSON punctuation already pays for its role markers.
TEMPLATE_TOKENS = 64
TOOL_TEMPLATE_TOKENS = 600
BUILTIN_TOOL_TOKENS = 1500
UNKNOWN_WINDOW = 1_000_000
# Allowances for media, whose tokens the body's size doesn't show.
MOST_IMAGE_TOKENS = 16_384
AUDIO_BYTES_PER_TOKEN = 32  # of base64: 8 kbit/s audio then counts as 41 tokens a second
STORED_AUDIO_TOKENS = 20 * 60 * 41  # behind a link or a file id, where providers take up to 20 minutes
_LARGER_IMAGES = {re.compile(r"gpt-(5\.[6-9]|[6-9])"): 36_000, re.compile("gpt-4o-mini"): 48_169}

_OPEN_END = 64  # bytes of closing brackets, after which the next step may extend the last item
_MOST_OPEN_ITEMS = 32
_ITEM_DIGEST_BYTES, _MOST_KEPT_ITEMS = 6, 1000
_RECENT_REFERENCES = 16
# Clients move these marks forward at every step; the text under them is unchanged.
_CACHE_MARK = re.compile(rb',"(?:cache_control|prompt_cache_breakpoint)":(?:\{[^{}]{0,80}\}|true)')
_PLAIN_TEXT_PART = frozenset({"type", "text", "cache_control"})


class Prompt(Struct, frozen=True):
    """A request as one deployment will get it, and the size of its input."""

    request: Request
    bound: int
    likely_tokens: int  # a fair guess, where the bound may be four times too high
    counted: Counted  # to remember, once the provider has given its tokens


def prompt_bytes(request: Request) -> bytes:
    """Everything that becomes input."""
    fields = [request.body.fields.get(name) for name in request.api.prompt_fields]
    return _CACHE_MARK.sub(b"", encode([*fields, request.history.values()]))


class _Size(NamedTuple):
    """Of input that the provider has not counted."""

    length: int
    media_tokens: int
    documents: int


class _Items(NamedTuple):
    digests: list[bytes]
    lengths: list[int]
    last: bytes
    marked: list[int]  # the places of those with a cache mark
    long_cache: bool


def measure(request: Request, deployment: Deployment, known: PromptState) -> Prompt:
    """Decodes only the items that the provider has not counted, and the last that it has."""
    history, fields, counted = request.history, request.body.fields, known.counted
    if counted and (counted.deployment != deployment.counts_as or request.references):
        counted = None
    closed, start = _unchanged_start(history, counted)
    values = history.values(start)
    digests, lengths, last_item, marked, long_cache = _read_items(values)
    before = counted.item_digests if counted else b""
    split = max(0, len(before) - (counted.items - start) * _ITEM_DIGEST_BYTES) if counted else 0
    fresh = _fresh(digests, before[split:])
    media = history.media_of({start + at for at in fresh} if counted else range(len(history.items)))
    size = _Size(sum([lengths[at] + 1 for at in fresh]), _media_tokens(media, deployment), _documents(media))
    if counted and counted.field_digests is None:
        size = _less_open_part(size, counted, prompt_bytes(request), is_whole=True)
    elif counted and (last := counted.items - 1 - start) in fresh and before[-_ITEM_DIGEST_BYTES:] not in digests:
        size = _less_open_part(size, counted, _plainly_spelled(values[last], encode(values[last])))

    names, parts = request.api.prompt_fields, request.body.parts
    field_digests = tuple([_digest(parts[name]) if name in parts else b"" for name in names])
    old_digests = (counted.field_digests or field_digests) if counted else [b""] * len(names)
    changed = [
        encode(fields.get(name))
        for name, old, new in zip(names, old_digests, field_digests, strict=False)
        if old != new
    ]
    length, counted_tokens = size.length + sum(map(len, changed)), counted.tokens if counted else 0
    tokens = counted_tokens + max(0, length + size.media_tokens) + TEMPLATE_TOKENS
    if changed:
        tokens += _tool_template_tokens(request)
    unseen = size.documents > 0 or bool(request.stored_prompt and changed)
    if request.references:
        unseen, tokens = unseen or not _knows_references(request, known), tokens + known.peak_tokens
    if not request.api.takes_batches:
        tokens = (deployment.window or UNKNOWN_WINDOW) if unseen else min(tokens, deployment.window or tokens)

    # The last item stays open, and so does any recent one with a cache mark, as the mark will move.
    closing = next((at for at in marked if at >= len(values) - _MOST_OPEN_ITEMS), max(0, len(values) - 1))
    for item in history.items[start : start + closing]:
        closed.update(memoryview(item))
    last_media = history.media_of({len(history.items) - 1})
    open_text = memoryview(last_item)[: None if _documents(last_media) else -_OPEN_END]  # its end may name a file
    hints = [*changed, *[encode([key, fields[key]]) for key in fields if "cache" in key]]
    if counted and counted.field_digests is None:  # format 1 kept no such flag
        hints.append(request.body.raw)
    long_cache = long_cache or any(map(_asks_for_long_cache, hints))
    next_counted = Counted(
        deployment.counts_as, len(open_text), _digest(open_text), 0, _media_tokens(last_media, deployment),
        _documents(last_media), start + closing, closed.digest(16), field_digests,
        audio=request.speaks or bool(counted and counted.audio) or any(each.kind == "audio" for each in media),
        long_cache=long_cache or bool(counted and counted.long_cache),
        items=len(history.items),
        item_digests=b"".join([before[:split], *digests])[-_MOST_KEPT_ITEMS * _ITEM_DIGEST_BYTES :],
    )  # fmt: skip
    likely = counted_tokens + max(0, length - sum([len(each.data) for each in media])) // 4
    prompt = Prompt(request, tokens, likely, next_counted)
    if counted and not start:  # it may be far shorter now
        return min(prompt, measure(request, deployment, replace(known, counted=None)), key=lambda each: each.bound)
    return prompt


def _read_items(values: Sequence[Any]) -> _Items:
    """One at a time, so that a large history is never held twice."""
    digests, lengths, item, marked, long_cache = [], [], b"", [], False
    for at, value in enumerate(values):
        item = encode(value)
        if b"cache" in item:
            long_cache = long_cache or _asks_for_long_cache(item)
            marked += [at] * bool(_CACHE_MARK.search(item))
        item = _plainly_spelled(value, item)
        digests.append(_digest(item)[:_ITEM_DIGEST_BYTES])
        lengths.append(len(item))
    return _Items(digests, lengths, item, marked, long_cache)


def _asks_for_long_cache(text: bytes) -> bool:
    return b"cache" in text and (b'"1h"' in text or b'"12h"' in text)


def _unchanged_start(history: History, counted: Counted | None) -> tuple[blake3, int]:
    """The items that are byte for byte as they were counted: their hash so far, and how many they are."""
    if counted and 0 < counted.closed_items < len(history.items):
        closed = blake3(b"".join(history.items[: counted.closed_items]))
        if closed.digest(16) == counted.closed_digest:
            return closed, counted.closed_items
    return blake3(), 0


def only_adds(known: PromptState, prompt: Prompt) -> bool:
    """Whether its history starts with the one that was counted last."""
    old, new = known.counted, prompt.counted
    if not old or prompt.request.references:
        return True
    forgotten = (new.items - old.items) * _ITEM_DIGEST_BYTES - (len(new.item_digests) - len(old.item_digests))
    return new.item_digests.startswith(old.item_digests[max(0, forgotten) :])


def _plainly_spelled(item: Any, encoded: bytes) -> bytes:
    """Without cache marks, and with a lone text part as a string. Neither changes its tokens."""
    match item:
        case {"content": [{"text": str(text)} as part]} if part.keys() <= _PLAIN_TEXT_PART:
            encoded = encode(item | {"content": text})
    return _CACHE_MARK.sub(b"", encoded)


def _fresh(digests: Sequence[bytes], counted: bytes) -> Sequence[int]:
    """The places of the items that were not counted, wherever the others have moved."""
    if not counted:
        return range(len(digests))
    left, fresh = (
        Counter([counted[at : at + _ITEM_DIGEST_BYTES] for at in range(0, len(counted), _ITEM_DIGEST_BYTES)]),
        [],
    )
    for at, digest in enumerate(digests):
        left[digest] -= 1
        if left[digest] < 0:
            fresh.append(at)
    return fresh


def _less_open_part(size: _Size, counted: Counted, text: bytes, *, is_whole: bool = False) -> _Size:
    """For a client that has added to its last item. In format 1 the whole prompt was open."""
    size = size._replace(length=len(text)) if is_whole else size
    if _digest(text[: counted.open_length]) != counted.open_digest:
        return size
    return _Size(
        size.length - counted.open_length,
        size.media_tokens - counted.open_media_tokens,
        size.documents - counted.open_documents,
    )


def _digest(data: Any) -> bytes:
    return sha256(data).digest()[:16]


def _media_tokens(media: Sequence[Attachment], deployment: Deployment | None = None) -> int:
    """Their allowances, less their base64, which says little about tokens. Without a model, the most on any."""
    tokens = 0
    for each in media:
        if each.kind == "image":
            larger = [most for name, most in _LARGER_IMAGES.items() if not deployment or name.search(deployment.name)]
            tokens += max(larger, default=MOST_IMAGE_TOKENS)
        elif each.kind == "audio":
            is_elsewhere = not each.data or "://" in each.data[:16]
            tokens += STORED_AUDIO_TOKENS if is_elsewhere else len(each.data) // AUDIO_BYTES_PER_TOKEN
        tokens -= len(each.data)
    return tokens


def _documents(media: Sequence[Attachment]) -> int:
    """Any of them may fill the window."""
    return sum([each.kind == "document" for each in media])


def _tool_template_tokens(request: Request) -> int:
    builtin = sum(schema is None for schema in request.tools.values()) if request.builtin_tools else 0
    return TOOL_TEMPLATE_TOKENS * bool(request.tools) + BUILTIN_TOOL_TOKENS * builtin


def _knows_references(request: Request, known: PromptState) -> bool:
    return len(request.references) <= known.reference_count + _RECENT_REFERENCES and all(
        crc32(reference.encode()) in known.references for reference in request.references[-_RECENT_REFERENCES:]
    )


def after_reply(known: PromptState, prompt: Prompt, reply: Reply, *, will_recur: bool) -> PromptState:
    """`will_recur`: the next request should start with this one, which it may not if we added a note."""
    references, usage = prompt.request.references, reply.usage
    if usage is None or not usage.input:
        return known
    if will_recur and not references:
        known = replace(known, counted=replace(prompt.counted, tokens=usage.input))
    if not reply.references:
        return known
    seen = [crc32(id.encode()) for id in (*references[-_RECENT_REFERENCES:], *reply.references)]
    kept = (*(old for old in known.references if old not in seen), *seen)[-4 * _RECENT_REFERENCES :]
    peak_tokens = max(known.peak_tokens, usage.input + usage.output)
    return replace(known, peak_tokens=peak_tokens, references=kept, reference_count=len(references))


def with_added_items(known: PromptState, added: Request) -> PromptState:
    """After items were put into the history that the provider holds."""
    media = added.history.media()
    tokens = known.peak_tokens + len(prompt_bytes(added)) + _media_tokens(media)
    return replace(known, peak_tokens=UNKNOWN_WINDOW if _documents(media) or added.references else tokens)
