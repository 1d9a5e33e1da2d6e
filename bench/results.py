"""Tool results as agents get them: code, logs, JSON and prose, in equal shares. Logs and JSON are full of ids."""

import asyncio
import inspect
import json
import random
import uuid
from pydoc_data.topics import topics

_chance = random.Random(1)


def _id() -> str:
    return str(uuid.UUID(int=_chance.getrandbits(128)))


def _time() -> str:
    return "2026-12-{:02d}T{:02d}:{:02d}:{:02d}Z".format(*(_chance.randrange(1, most) for most in (29, 24, 60, 60)))


def _log_line() -> str:
    level, route = _chance.choice(["INFO", "INFO", "DEBUG", "WARN"]), _chance.choice(["orders", "users", "carts"])
    return f"{_time()} {level} GET /{route}/{_chance.randrange(10**6)} request_id={_id()} {_chance.randrange(900)}ms\n"


def _row() -> str:
    return json.dumps({"id": _id(), "created": _time(), "total": _chance.randrange(10**5) / 100, "tags": ["new"]})


_TEXTS = [
    inspect.getsource(asyncio.base_events).replace("#", ""),
    "".join(_log_line() for _ in range(5000)),
    "".join(topics.values()).replace("#", ""),
]
_ROWS = [_row() for _ in range(5000)]


def tool_result(chars: int, tag: str) -> str:
    """About `chars` long, with the tag near its end."""
    if text := _chance.choice([*_TEXTS, None]):
        start = _chance.randrange(len(text) - chars)
        return f"{text[start : start + chars]} {tag}"
    rows = _chance.sample(_ROWS, chars // (len(_ROWS[0]) + 2))
    return f'{{"rows": [{", ".join(rows)}], "next": "{tag}"}}'
