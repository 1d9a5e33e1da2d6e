"""The opt-in capture file: one JSON line a call, with its prompt and reply, for `replay`."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from proxy.apis.body import encode
from proxy.apis.view import Reply, View
from proxy.conversation.prints import result_text
from proxy.conversation.steps import THOUGHT, read_action, step_inside, steps_backwards
from proxy.guards.judge import Standing
from proxy.observe.decision import Decision
from proxy.observe.lines import LineWriter

FORMAT = 1
_SHOWN_CHARS = 2000


def _without(secrets: Iterable[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, "[redacted]") if len(secret) >= 8 else text
    return text


def line(
    decision: Decision, view: View, reply: Reply | None, standing: Standing, payer: str, secrets: Iterable[str]
) -> bytes:
    record = {
        "capture": FORMAT,
        "conversation": decision.conversation,
        "agent": decision.agent,
        "payer": payer,
        "api": view.api.name,
        "arrived_at": standing.now,
        "ended_at": decision.at,
        "aside": standing.is_aside,
        "code": decision.code,
        "request": view.body,
        "reply": reply if decision.outcome in ("ok", "abandoned") else None,
    }
    return _without(secrets, encode(record).decode()).encode() + b"\n"


def step_texts(view: View, reply: Reply | None, secrets: Iterable[str]) -> dict[str, str]:
    """For the dashboard: what the model saw last, and what it made of it."""
    step = next(steps_backwards(view.turns), None)
    if step is None and view.turns:
        step = step_inside(view.turns[-1].text)
    seen = [*step.results, *filter(None, [step.spoken])] if step else view.turns[-1:]
    texts = {"observation" if step and step.results else "prompt": "\n".join(map(result_text, seen))}
    if reply:
        action = read_action(reply.text, reply.calls)
        said = "\n".join(
            call.arguments if call.freeform and not call.id else f"{call.name} {call.arguments}"
            for call in action.calls
        )
        texts |= {"thought": THOUGHT.sub("", action.thought, 1), "answer" if action.is_speech else "action": said}
    return {name: _without(secrets, text).strip()[:_SHOWN_CHARS] for name, text in texts.items() if text.strip()}


class CaptureFile:
    def __init__(self) -> None:
        self._writer = LineWriter()
        self._path = Path()

    def write(self, path: Path, line: bytes) -> None:
        self._path = path
        self._writer.add(line)

    def flush(self, *, wait: bool = False) -> str | None:
        """Says what went wrong, if anything did."""
        error = self._writer.flush(partial(_append, self._path), wait=wait)
        lost, self._writer.lost = self._writer.lost, 0
        if error or lost:
            return f"calls are missing from the capture file {self._path}: {error or 'the disk is too slow'}"
        return None


def _append(path: Path, lines: bytes) -> None:
    with open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
        file.write(lines)
