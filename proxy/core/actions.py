"""What guards do to calls, as `x-loopfuse-actions`, the log and the metrics name it."""

from typing import Literal, NamedTuple

ActionName = Literal[
    "warned", "told", "clamped", "downgraded", "waited", "overrun", "cut", "retried", "fallback", "queued", "adjusted",
    "nudged", "switched", "answered", "reasked", "result-marked", "result-cut", "observation-cut", "trimmed",
    "summarised", "unmetered", "unrecorded", "stop", "truncated", "notes-kept", "thinking-dropped", "moved",
]  # fmt: skip


class GuardAction(NamedTuple):
    name: ActionName
    limit: str = ""  # the policy key behind it


class Actions(list[GuardAction]):
    """Those of one stage of a call, as they happen."""

    def add(self, name: ActionName, limit: str = "") -> None:
        if (action := GuardAction(name, limit)) not in self:
            self.append(action)
