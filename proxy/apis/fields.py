"""A request's own fields, which must have the right type."""

from typing import Any

from proxy.core.errors import Refusal, bad_request
from proxy.core.json import Json


def wrong_type(name: str, expected: str) -> Refusal:
    return bad_request(f"'{name}' must be {expected}.", "invalid_type")


_KIND_NAMES = {str: "a string", bool: "true or false", list: "an array", dict: "an object"}


def optional(body: Json, name: str, kind: type, where: str = "") -> Any:
    value = body.get(name)
    if value is not None and type(value) is not kind:
        raise wrong_type(where + name, _KIND_NAMES[kind])
    return value


def whole_number(body: Json, name: str, least: int = 0) -> int | None:
    value = body.get(name)
    if value is None:
        return None
    if type(value) not in (int, float) or not least <= value <= 10**9 or value != int(value):
        raise wrong_type(name, f"a whole number from {least} to a billion")
    return int(value)


def model_name(body: Json) -> str:
    model = body.get("model")
    if type(model) is not str or not 0 < len(model) <= 256 or not model.isprintable():
        raise wrong_type("model", "a model's name, of at most 256 printable characters")
    return model
