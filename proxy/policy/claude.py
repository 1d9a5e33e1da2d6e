"""Which Claude model a name stands for, as what it accepts depends on its version."""

import re

_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d{1,2})(?:[.-](\d{1,2}))?(?!\d)")


def claude_version(name: str) -> tuple[int, int] | None:
    found = _VERSION.search(name)
    return (int(found[1]), int(found[2] or 0)) if found else None
