"""Checking arguments against a caller's JSON Schema, without letting that schema fetch or stall anything."""

from collections.abc import Callable, Iterator
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.protocols import Validator
from referencing import Registry

MOST_KEYWORDS = 20_000  # references can make a small schema take exponential time


class _Checker:
    def __init__(self, schema: dict[str, Any]) -> None:
        base = validators.validator_for(schema, default=Draft202012Validator)
        keywords = {name: self._counted(check) for name, check in base.VALIDATORS.items()}
        self._left = 0
        self._validator: Validator = validators.extend(base, keywords)(_tamed(schema), registry=Registry())  # type: ignore[no-untyped-call]

    def _counted(self, check: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any) -> Any:
            self._left -= 1
            if self._left < 0:
                raise RecursionError
            return check(*arguments)

        return counted

    def first_error(self, instance: Any) -> ValidationError | None:
        self._left = MOST_KEYWORDS
        errors: Iterator[ValidationError] = self._validator.iter_errors(instance)
        return next(errors, None)


def _tamed(schema: Any) -> Any:
    """Without regular expressions, which may backtrack, nor `$schema`, which would switch our counting off."""
    if isinstance(schema, list):
        return [_tamed(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    dropped = {key for key in ("pattern", "$schema") if isinstance(schema.get(key), str)}
    dropped |= {"uniqueItems"} if schema.get("uniqueItems") is True else set()  # quadratic over objects
    if "patternProperties" in schema:
        dropped |= {"patternProperties", "additionalProperties", "unevaluatedProperties"}
    return {
        key: value if key in ("const", "enum") else _tamed(value) for key, value in schema.items() if key not in dropped
    }


def checker_for(schema: dict[str, Any]) -> Callable[[Any], ValidationError | None]:
    return _Checker(schema).first_error
