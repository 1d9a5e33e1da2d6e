"""A request's settings were chosen for the model that it names. A stand-in goes without those that it refuses."""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from zlib import crc32

from proxy.core.json import Json, as_dict, as_dicts, as_text, encode
from proxy.policy.claude import claude_version

# A reply keeps its form without any of these. A dot leads into an object.
_SETTINGS = (
    "temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "logit_bias", "seed", "stop",
    "thinking", "reasoning_effort", "reasoning", "output_config.effort", "verbosity", "text.verbosity", "include",
    "speed", "service_tier", "inference_geo", "prediction", "prompt_cache_retention", "parallel_tool_calls",
)  # fmt: skip


def _given(fields: Json) -> Iterator[tuple[str, Any]]:
    for path in _SETTINGS:
        outer, _, name = path.rpartition(".")
        if (value := (as_dict(fields.get(outer)) if outer else fields).get(name)) is not None:
            yield path, value


def _print_of(path: str, value: Any) -> int:
    """With the value, so that one caller's mistake takes no setting from the others."""
    return crc32(encode([path, value]))


def blamed_setting(fields: Json, error: str, refused: tuple[int, ...]) -> int | None:
    """The first that the error names, of those that were sent."""
    named = [
        (found.start(), _print_of(path, value))
        for path, value in _given(fields)
        if (found := re.search(rf"\b{path.rpartition('.')[2]}\b", error))
    ]
    return next((setting for _, setting in sorted(named) if setting not in refused), None)


def refits(fields: Json, model: str, refused: tuple[int, ...]) -> Json:
    """Top-level changes; None removes a field."""
    version, thinking = claude_version(model), as_dict(fields.get("thinking"))
    known = _refused_by_claude(model, version, thinking) if version else []
    changes: Json = {}
    if version and version >= (4, 7) and thinking.get("type") == "enabled":
        changes["thinking"] = _without(thinking, "budget_tokens") | {"type": "adaptive"}
    unwanted = [path for path, value in _given(fields | changes) if path in known or _print_of(path, value) in refused]
    return changes | _removing(fields, unwanted)


def _refused_by_claude(model: str, version: tuple[int, int], thinking: Json) -> list[str]:
    if version >= (4, 6):
        return ["temperature", "top_p", "top_k"] * (version >= (4, 7))
    takes_effort = version == (4, 5) and "opus" in model
    return [
        "inference_geo",
        "speed",
        *["thinking"] * (thinking.get("type") == "adaptive"),
        *["output_config.effort"] * (not takes_effort),
    ]


def _removing(fields: Json, paths: Iterable[str]) -> Json:
    changes: Json = {}
    for path in paths:
        outer, _, name = path.partition(".")
        changes[outer] = (_without(fields[outer], name) or None) if name else None
    management = as_dict(fields.get("context_management"))
    if "thinking" in changes and (edits := as_dicts(management.get("edits"))):  # this one is refused without thinking
        kept = [edit for edit in edits if not as_text(edit.get("type")).startswith("clear_thinking")]
        changes["context_management"] = management | {"edits": kept} if kept else None
    return changes


def _without(setting: Json, name: str) -> Json:
    return {key: value for key, value in setting.items() if key != name}
