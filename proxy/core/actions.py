"""What guards do to calls, as `x-loopfuse-actions`, the log and the metrics name it."""

from typing import Literal, NamedTuple

ActionName = Literal[
    "warned", "told", "clamped", "downgraded", "waited", "overrun", "cut", "retried", "fallback", "queued", "adjusted",
    "nudged", "switched", "answered", "reasked", "result-marked", "result-cut", "observation-cut", "trimmed",
    "summarised", "unmetered", "unrecorded", "stop",
]  # fmt: skip


class GuardAction(NamedTuple):
    name: ActionName
    limit: str = ""  # the policy key behind it
