"""Writing new conversation limits into a policy, each with a comment."""

import re
from collections.abc import Mapping
from typing import TypeVar

import yaml
from yaml import MappingNode, Node, ScalarNode
from yaml.constructor import SafeConstructor

Limits = Mapping[str, tuple[str, str]]  # by key: its value as YAML, and a comment
N = TypeVar("N", bound=Node)
_TEXT, _SECTION = "tag:yaml.org,2002:str", "tag:yaml.org,2002:map"
_PLACE = "loopfuse-limit-"


def with_limits(policy: bytes, limits: Mapping[str, Limits]) -> str:
    """`limits` are by agent, or "" for the top level. All else stays as it was written, but for its comments."""
    root, lines = _own_copy(yaml.compose(policy or b"version: 1", yaml.SafeLoader)), list[str]()
    for agent, own in limits.items():
        section = root
        for name in ("agents", agent, "conversation") if agent else ("conversation",):
            found = next((value for key, value in reversed(section.value) if key.value == name), None)
            section = _put(section, name, _own_copy(found))
        for key, (value, comment) in own.items():
            _put(section, key, ScalarNode(_TEXT, f"{_PLACE}{len(lines)}"))
            lines.append(f"{value}  # {comment}")
    text: str = yaml.serialize(root, allow_unicode=True, width=120)
    return re.sub(rf"{_PLACE}(\d+)$", lambda place: lines[int(place[1])], text, flags=re.MULTILINE)


def _own_copy(section: Node | None) -> MappingNode:
    """An alias may share it with another agent. It gets one key a line, so that each can have a comment."""
    copy = MappingNode(_SECTION, list(section.value) if isinstance(section, MappingNode) else [], flow_style=False)
    SafeConstructor().flatten_mapping(copy)
    copy.value = list({key.value: (key, value) for key, value in copy.value}.values())
    return copy


def _put(section: MappingNode, name: str, value: N) -> N:
    entries = {key.value: (key, old) for key, old in section.value}
    section.value = list((entries | {name: (ScalarNode(_TEXT, name), value)}).values())
    return value
