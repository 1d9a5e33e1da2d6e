"""Telling which models' names differ only in their version."""

import re

_SNAPSHOT = re.compile(r"[-@](\d{8}|\d{4}-\d\d-\d\d|latest)$")
_SHORT_DATE = re.compile(r"-(\d{4})$")  # as in grok-4-0709, or mistral-large-2512, where it is the only version
_VERSION = re.compile(r"\d+(?:[.-]\d+)*(?![a-z\d])")  # not a size, such as 70b

Version = tuple[tuple[int, ...], int]  # later ones sort higher


def family_and_version(name: str) -> tuple[str, Version] | None:
    """None if the name has no version."""
    name = _SNAPSHOT.sub("", name)
    date = _SHORT_DATE.search(name)
    name = _SHORT_DATE.sub("", name)
    numbers = tuple(int(number) for found in _VERSION.findall(name) for number in re.split("[.-]", found))
    if not numbers and not date:
        return None
    return _VERSION.sub("#", name) if numbers else f"{name}-#", (numbers, int(date[1]) if date else 0)
