"""Recognising a conversation with no help from the client.

Each reply leaves marks in the ledger: fingerprints that the next request of the same run can reproduce. Each request
brings probes, the most telling first.
"""

import re
from collections.abc import Iterator, Sequence
from hashlib import sha256

from proxy.apis.request import Request
from proxy.core.chat import Reply, ToolCall, Turn
from proxy.runs.conversation import ACTIVE_SECONDS, Probe
from proxy.runs.fingerprints import canonical
from proxy.runs.steps import OBSERVATION

WEAK_USES = 3  # so that many calls which merely quote one transcript don't all join it
RESTARTS = 2
_SCANNED_CHARS = 16_000
_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{8,}")
_ID_IN_TEXT = re.compile(r"(?<![\w-])[\w-]{9,80}(?![\w-])", re.ASCII)
_ID_PREFIX = re.compile(r"""call|tool|fc_|id['"]?[:=] ?['"]?$""")
_ADDITION = re.compile(r"\n[ \t]{0,8}[^\W\d][^\n:：]{0,24}[:：]|Observation|</")
_WHITESPACE = b" \t\r\n"
# The first letter of a mark says what kind it is.
BY_ID, BY_TEXT, BY_TAIL, BY_RETRY, BY_RESTART = "itlrs"


def digest(*parts: str) -> str:
    return sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:24]


def id_mark(scope: str, id: str) -> str:
    return BY_ID + digest(scope, id)


def is_telling(call_id: str) -> bool:
    """Unlike `call_1` or `functions.WebSearch:0`, which every run of some frameworks and servers has."""
    runs = () if ":" in call_id else _RANDOM_RUN.findall(call_id)
    return any(len(set(run)) >= 6 and not run.isalpha() for run in runs)


def _squeezed(text: str) -> bytes:
    return text.encode().translate(None, _WHITESPACE)


def _names(calls: Sequence[ToolCall]) -> bytes:
    return "".join(call.name for call in calls).encode()


def _arguments(calls: Sequence[ToolCall]) -> bytes:
    return b"".join(canonical(call.arguments) for call in calls).translate(None, _WHITESPACE)


def _first_line(text: str) -> bytes:
    return _squeezed(text.lstrip()[:200].partition("\n")[0])[:64]


def reply_start(text: str, calls: Sequence[ToolCall]) -> bytes:
    """The start of a reply, which stays the same whatever the client appends to it."""
    start = text[:1000].partition("Calling tools:")[0].partition("</")[0]
    if observed := OBSERVATION.search(start):
        start = start[: observed.start()]
    return _squeezed(start)[:256] + _names(calls) + _arguments(calls)


class Recogniser:
    """Makes one request's probes and marks, under one caller's scope."""

    def __init__(self, request: Request, scope: str) -> None:
        self._history, self._references, self._scope = request.history, request.references, scope
        self._turns = turns = request.history.recent(2)
        opening = request.history.opening()
        self._replies = [at for at in range(-1, -len(turns) - 1, -1) if turns[at].role == "assistant"][:2]
        self.is_opening = not self._replies and not request.references
        self.opening = digest(scope, *[turn.text for turn in opening])
        self._task = next((turn.text for turn in (*opening, *turns) if turn.role != "system"), "")
        self._hashed = sha256(scope.encode())
        self._hashed_turns = 0

    def id_mark(self, id: str) -> str:
        return id_mark(self._scope, id)

    def retry_mark(self) -> str:
        last = self._turns[-1] if self._turns else Turn("user", "")
        return BY_RETRY + digest(
            self.opening, str(len(self._history.items)), last.call_id, last.text, *self._references[-1:]
        )

    def probes(self) -> list[Probe]:
        ids = list(self._references[:-3:-1])
        for index in self._replies:
            ids += [call.id for call in self._turns[index].calls[:1] if is_telling(call.id)]
        probes = [Probe(self.retry_mark(), max_uses=1), *(Probe(self.id_mark(id)) for id in ids)]
        if not ids:
            probes += [Probe(self.id_mark(id), WEAK_USES, ACTIVE_SECONDS) for id in self._ids_in_text()]
            probes += map(Probe, self._transcript_probes())
        for index in self._replies:
            turn = self._turns[index]
            marks = self._tail_marks(index, reply_start(turn.text, turn.calls))
            probes += [Probe(mark, WEAK_USES, ACTIVE_SECONDS) for mark in marks]
            if turn.calls or not OBSERVATION.match(turn.text.lstrip()):
                break
        for index in () if ids else self._replies[:1]:  # the client may have cut our reply, or added to it
            probes.append(Probe(self._transcript_mark(index, b"\1" + _first_line(self._turns[index].text))))
        if self.is_opening:
            probes.append(Probe(BY_RESTART + self.opening, RESTARTS))
        return probes

    def marks(self, reply: Reply, *, echoes_ids: bool) -> tuple[list[str], list[str]]:
        """(marks that last as long as the conversation, marks that only serve while it is active)"""
        ids = [call.id for call in reply.calls if is_telling(call.id)]
        lasting = [self.id_mark(id) for id in (*ids[:8], *reply.references)]
        if ids and echoes_ids:
            return lasting, []
        said = _squeezed(reply.text) + _names(reply.calls) + _arguments(reply.calls)
        lasting.append(self._transcript_mark(0, said))
        if reply.text.strip():
            lasting.append(self._transcript_mark(0, b"\1" + _first_line(reply.text)))
        return lasting, self._tail_marks(0, reply_start(reply.text, reply.calls))

    def _transcript_mark(self, end: int, rest: bytes) -> str:
        """Of the turns before `end`, counted back from the last, and more; whatever their roles, spacing or bounds."""
        turns = len(self._history.turns) + end
        if turns < self._hashed_turns:
            self._hashed, self._hashed_turns = sha256(self._scope.encode()), 0
        for turn in self._history.turns[self._hashed_turns : turns]:
            self._hashed.update(_squeezed(turn.text) + _names(turn.calls))
        self._hashed_turns = turns
        whole = self._hashed.copy()
        whole.update(rest)
        return BY_TEXT + whole.hexdigest()[:24]

    def _transcript_probes(self) -> list[str]:
        """Our reply may end with a turn, or wherever the client began to add to one."""
        marks: list[str] = []
        for index in sorted(self._replies or [-1] * bool(self._turns)):
            turn, own = self._turns[index], list[str]()
            if turn.role == "assistant":
                own.append(
                    self._transcript_mark(index, _squeezed(turn.text) + _names(turn.calls) + _arguments(turn.calls))
                )
            own += [self._transcript_mark(index, _squeezed(turn.text[:cut])) for cut in _cuts(turn.text)]
            marks = own + marks
        return list(dict.fromkeys(marks))

    def _tail_marks(self, index: int, said: bytes) -> list[str]:
        if not said or index == -len(self._turns):
            return []
        spoken = said.decode(errors="ignore")
        marks = [BY_TAIL + digest(self._scope, _squeezed(self._turns[index - 1].text[-1000:]).decode(), spoken)]
        if len(said) >= 20:  # for a client that keeps only the task and the latest step
            marks.append(BY_TAIL + digest(self._scope, spoken, self._task[:2000]))
        return marks

    def _ids_in_text(self) -> Iterator[str]:
        text = "\n".join(turn.text[-_SCANNED_CHARS:] for turn in self._turns[-2:] if turn.role != "system")
        found = 0
        for match in reversed(list(_ID_IN_TEXT.finditer(text)) if "call" in text or "tool" in text else []):
            start = match.start()
            if (_ID_PREFIX.match(match[0]) or _ID_PREFIX.search(text, max(0, start - 7), start)) and is_telling(
                match[0]
            ):
                yield match[0]
                if (found := found + 1) == 4:
                    return


def _cuts(text: str) -> list[int]:
    start = max(0, len(text) - _SCANNED_CHARS)
    cuts = [match.start() for match in _ADDITION.finditer(text, start)]
    observed = [match.start() for match in OBSERVATION.finditer(text)] if len(cuts) > 6 or start else []
    return sorted({*cuts[-6:], *observed[-3:]}, reverse=True)
