"""One line a call: readable on a terminal, JSON otherwise."""

import time
from typing import BinaryIO

import msgspec

from proxy.observe.decision import Decision
from proxy.observe.lines import LineWriter
from proxy.pricing.money import dollars

_encode = msgspec.json.Encoder().encode
_COLOURS = {"ok": 32, "passed": 32, "stopped": 31, "failed": 31, "error": 31}
_MOST_BUFFERED_BYTES = 8 * 2**20


class Log:
    def __init__(self, stream: BinaryIO | None, *, readable: bool = False) -> None:
        self._stream, self._readable, self._writer = stream, readable, LineWriter()

    def call(self, decision: Decision) -> None:
        if self._readable:
            self._add(_readable(decision).encode())
        else:  # the encoder leaves out defaults, and these two should always be there
            defaults = (decision.outcome == "ok") * b'"outcome":"ok",' + (
                decision.agent == "default"
            ) * b'"agent":"default",'
            self._add(b'{"event":"call",' + defaults + _encode(decision)[1:])

    def say(self, level: str, message: str) -> None:
        if self._readable:
            self._add(f"{_clock(time.time())} {_coloured(level)} {message}".encode())
        else:
            self._add(_encode({"event": level, "at": time.time(), "message": message}))

    def _add(self, line: bytes) -> None:
        if self._stream:
            self._writer.add(line + b"\n", _MOST_BUFFERED_BYTES)

    def flush(self, *, wait: bool = False) -> None:
        self._writer.flush(self._write, wait=wait)

    def _write(self, lines: bytes) -> None:
        assert self._stream
        self._stream.write(lines)
        self._stream.flush()


def _clock(at: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(at))


def _coloured(word: str) -> str:
    return f"\x1b[{_COLOURS.get(word, 33)}m{word:<9}\x1b[0m"


def _readable(d: Decision) -> str:
    parts = [_clock(d.at), _coloured(d.outcome), f"{d.conversation} #{d.step}" if d.conversation else d.api]
    parts += [d.agent] * (d.agent != "default") + [d.answered_by or d.model]
    if d.input_tokens:
        parts.append(f"{d.input_tokens}+{d.output_tokens} tokens {'~' * d.estimated}{dollars(d.nanousd)}")
    parts += ["(price guessed)" * d.price_guessed, f"{d.seconds:.2f}s", *d.actions, *d.findings, d.code or d.would_stop]
    parts.append(f"[{d.limit}]" * bool(d.limit))
    return " ".join(filter(None, parts))
