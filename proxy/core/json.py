"""Reading JSON that we did not write: strictly from callers, leniently from providers."""

import gc
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Raw

from proxy.core.errors import Refusal, bad_request

Json = dict[str, Any]
MAX_BODY_BYTES = 64 * 2**20
MAX_DEPTH = 128
# Once read, an object takes up to a hundred times its bytes, so a body may have only so many for its size.
FREE_CONTAINERS, CONTAINERS_PER_MB = 25_000, 5000
MAX_VALUES = 500_000  # keys count too
MAX_FIELDS = 1000
encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_split_object = msgspec.json.Decoder(dict[str, Raw]).decode
_skip = msgspec.json.Decoder(Raw).decode
split_array = msgspec.json.Decoder(list[Raw]).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_HALF_A_PAIR = re.compile(rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)")
_MOST_HALVES = 10_000
_MOST_INNER_CHARS = 300_000
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"{[,:"))
_NOT_SKELETON = _NOT_PUNCTUATION.replace(b'"', b"")


def decode(raw: bytes, decoder: Callable[[bytes], Any] = _decode) -> Any:
    try:
        return decoder(raw)
    except msgspec.DecodeError:
        # JavaScript writes half a surrogate pair when it cuts a string mid-emoji. That is valid JSON.
        if b"\0" in raw or (b"\\ud" not in raw and b"\\uD" not in raw):
            raise
        hidden = raw.replace(b"\\\\", b"\0\0")  # so that every backslash that is left starts an escape
        return decoder(_HALF_A_PAIR.sub(rb"\\ufffd", hidden, _MOST_HALVES).replace(b"\0", b"\\"))


def _punctuation(text: bytes) -> tuple[int, int]:
    marks = text.translate(None, _NOT_PUNCTUATION)
    containers = marks.count(b"{") + marks.count(b"[")
    return containers, len(marks) - containers


def _count_values(raw: bytes, most_containers: int) -> tuple[int, int]:
    """(containers, values), without decoding. Most bodies pass even with the punctuation in their strings counted."""
    if len(raw) <= MAX_VALUES:  # so only containers can be too many, and removing a byte is the fastest count
        containers = len(raw) - len(raw.replace(b"{", b"").replace(b"[", b"")) if len(raw) > 2 * FREE_CONTAINERS else 0
        values = 0
    else:
        containers, values = _punctuation(raw)
    if containers <= most_containers and values <= MAX_VALUES:
        return containers, values
    skeleton = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_SKELETON).replace(b'""', b"")
    if (strings := skeleton.count(b'"') // 2) > MAX_VALUES:
        return 0, strings
    return _punctuation(b"".join(skeleton.split(b'"')[::2]))


def split_request(raw: bytes) -> dict[str, Raw]:
    """Checks the syntax, and gives each field's bytes, so that only those that are read need be decoded."""
    most_containers = FREE_CONTAINERS + CONTAINERS_PER_MB * len(raw) // 10**6
    containers, values = _count_values(raw, most_containers)
    if values > MAX_VALUES:
        raise _too_large(f"{MAX_VALUES:,} keys and values")
    try:
        if not raw.startswith(b"{") and memoryview(decode(raw, _skip))[0] != ord("{"):
            raise bad_request("The request body must be a JSON object.", "invalid_type")
        parts: dict[str, Raw] = decode(raw, _split_object)
    except _UNREADABLE as error:
        raise _unreadable(error) from None
    if containers > most_containers:
        raise _too_large(f"{FREE_CONTAINERS:,} objects and arrays, plus {CONTAINERS_PER_MB:,} for each MB")
    if len(parts) > MAX_FIELDS:
        raise _too_large(f"{MAX_FIELDS:,} fields")
    return parts


def _too_large(limit: str) -> Refusal:
    return bad_request(f"The request body has more than {limit}.", "request_too_large", 413)


def parse_parts(parts: Iterable[Raw], depth: int) -> list[Any]:
    """Of a request, in which they lie `depth` levels down."""
    try:
        level = values = list(map(_decode, parts))
    except _UNREADABLE as error:
        raise _unreadable(error) from None
    for _ in range(MAX_DEPTH - depth):
        level = gc.get_referents(*level)  # the members of every list and dict on this level, at C speed
        if not level:
            return values
    if any(isinstance(value, dict | list) for value in level):
        raise _unreadable(RecursionError())
    return values


def parse_request(raw: bytes) -> Json:
    parts = split_request(raw)
    return dict(zip(parts, parse_parts(parts.values(), 1), strict=True))


def _unreadable(error: Exception) -> Refusal:
    if isinstance(error, RecursionError):
        return bad_request(f"The request body is nested more than {MAX_DEPTH} levels deep.", "too_deep")
    cause = "it is not UTF-8" if isinstance(error, UnicodeDecodeError) else str(error)
    return bad_request(f"The request body is not valid JSON: {cause}.", "invalid_json")


def as_dict(value: Any) -> Json:
    return value if type(value) is dict else {}


def as_dicts(value: Any) -> list[Json]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def as_text(value: Any) -> str:
    return value if type(value) is str else ""


def as_count(value: Any) -> int:
    return int(value) if type(value) in (int, float) and 0 < value < 10**10 else 0


def as_json_text(value: Any) -> str:
    return value if type(value) is str else "" if value is None else encode(value).decode()


def parse_reply(raw: bytes) -> Any:
    """None where it isn't JSON."""
    try:
        return decode(raw)
    except _UNREADABLE:
        return None


def parse_inner(text: str) -> Any:
    """JSON inside a caller's string. None where it isn't JSON, or is too long to be worth its memory."""
    return parse_reply(text.encode()) if len(text) <= _MOST_INNER_CHARS else None
