"""Recognising a conversation with no help from the client.

Each reply leaves marks in the ledger: fingerprints that the next request of the same run can reproduce. Each request
brings probes, the most telling first.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from hashlib import sha256
from zlib import crc32

from msgspec.structs import replace

from proxy.apis.request import Request
from proxy.core.chat import Reply, ToolCall, Turn
from proxy.runs.abridge import END_CHARS
from proxy.runs.conversation import ACTIVE_SECONDS, Probe
from proxy.runs.fingerprints import canonical
from proxy.runs.names import Names
from proxy.runs.speakers import telling_edits, typing_seconds, user_print
from proxy.runs.steps import OBSERVATION, steps_backwards

WEAK_USES = 3  # so that many calls which merely quote one transcript don't all join it
RESTARTS = 2
REPLIES_READ = 6  # frameworks put turns of their own after our reply
_HARNESS_CHARS = 40  # people repeat shorter things than that
_EARLY_ITEMS = 8
_SCANNED_CHARS = 16_000
_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{8,}")
_ID_IN_TEXT = re.compile(r"(?<![\w-])[\w-]{9,80}(?![\w-])", re.ASCII)
_ID_PREFIX = re.compile(r"""call|tool|fc_|id['"]?[:=] ?['"]?$""")
_ADDITION = re.compile(r"\n[ \t]{0,8}[^\W\d][^\n:：]{0,24}[:：]|Observation|</")
_WHITESPACE = b" \t\r\n"
# The first letter of a mark says what kind it is.
BY_ID, BY_TEXT, BY_TAIL, BY_RETRY, BY_RESTART, BY_REPEAT, BY_INSTRUCTIONS, BY_SESSION = "itlrsapc"
BY_START, BY_DELEGATION = "bd"  # these are for the loop guard
RETURNS, SAID = "ku"  # these find nothing: a tool returns results to its own thread; somebody said these words


def digest(*parts: str) -> str:
    return sha256(b"\0".join([part.encode(errors="replace") for part in parts])).hexdigest()[:24]


def conversation_id(scope: str, name: str) -> str:
    return digest(scope, name)[:16]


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


def _opening_words(text: str) -> str:
    return reply_start(text, ()).decode(errors="ignore")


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

    def __init__(self, request: Request, scope: str, names: Names) -> None:
        self._request, self._history, self.scope, self.names = request, request.history, scope, names
        # Text tells little, so it is matched only within one named conversation, or for one end user.
        self._user_scope = f"{scope} {names.user}" if names.user and not names.session else scope
        self._text_scope = f"{scope} {names.session}" if names.session else self._user_scope
        self._read(2)
        opening = self.opening_turns = request.history.opening()
        self.is_opening = not self._replies and not request.references
        self.opening = digest(scope, *[turn.text for turn in opening])
        self._task = next((turn.text for turn in (*opening, *self._turns) if turn.role != "system"), "")
        self.system = b"\n".join([turn.text.encode() for turn in opening if turn.role == "system"])
        self.instructions = crc32(" ".join(request.tools).encode(), crc32(self.system))
        step = next(steps_backwards(self._turns), None) if self._turns and self._turns[-1].role != "tool" else None
        self._spoken = step.spoken if step and not step.results and not request.references else None
        self._hashed, self._hashed_turns = sha256(self._text_scope.encode()), 0

    def _read(self, replies: int) -> None:
        self._turns = turns = self._history.recent(replies)
        self._replies = [at for at in range(-1, -len(turns) - 1, -1) if turns[at].role == "assistant"][:replies]

    @cached_property
    def task(self) -> int:
        return crc32(b"\0".join([turn.text.encode() for turn in self.opening_turns if turn.role != "system"]))

    @property
    def asks_for_title(self) -> bool:
        """Coding agents make such a call beside their first, and it may arrive before it."""
        return not self._request.tools and (self._request.structured or b"title" in self.system.lower())

    def retry_mark(self) -> str:
        if self._spoken:
            return BY_RETRY + self._transcript_mark(0, b"")[1:]
        last, size = self._turns[-1] if self._turns else Turn("user", ""), str(len(self._history.items))
        apart = [] if self._text_scope == self.scope else [self._text_scope]
        return BY_RETRY + digest(self.opening, size, last.call_id, last.text, *self._request.references[-1:], *apart)

    def restart_mark(self, opening: str) -> str:
        return BY_RESTART + (opening if self._user_scope == self.scope else digest(self._user_scope, opening))

    def start_mark(self, opening: str, first_steps: int) -> str:
        return BY_START + digest(self._user_scope, opening, str(first_steps))

    def instructions_mark(self) -> str:
        """In a named conversation, for the thread that last ran under them. Their counters and clocks don't matter."""
        start = self.system[:1000].translate(None, b"0123456789")[:200].decode(errors="ignore")
        return BY_INSTRUCTIONS + digest(self._text_scope, start, *self._request.tools)

    def session_mark(self, session: str) -> str:
        return BY_SESSION + digest(self.scope, session)

    def returns_mark(self, tool: str) -> str:
        return RETURNS + digest(self.scope, tool)

    def first_probes(self) -> tuple[list[Probe], bool]:
        """Also whether `later_probes` has more. Those take reading further back, and are seldom needed."""
        ids = self._id_probes()
        probes = [Probe(self.retry_mark(), max_uses=1), *ids]
        return (probes, True) if ids else (probes + self.later_probes(), False)

    def later_probes(self) -> list[Probe]:
        self._read(REPLIES_READ)
        probes = self._id_probes()
        has_ids = bool(probes)
        if not has_ids and not (self.is_opening and self.names.session):
            scopes = dict.fromkeys((self._user_scope, self.scope))
            marks = [id_mark(scope, id) for id in self._ids_in_text() for scope in scopes]
            # One that quotes a finished run is its judge, and no part of it.
            probes += [Probe(mark, WEAK_USES, ACTIVE_SECONDS, only_running=self.is_opening) for mark in marks]
        if self._spoken:
            return probes + self._probes_for_a_person(self._spoken)
        probes += () if has_ids else map(Probe, self._transcript_probes())
        for index in self._replies[:2]:
            turn = self._turns[index]
            probes += [
                Probe(mark, WEAK_USES, ACTIVE_SECONDS) for mark in self._tail_marks(index, turn.text, turn.calls)
            ]
            if turn.calls or not OBSERVATION.match(turn.text.lstrip()):
                break
        probes += () if has_ids else map(Probe, self._first_line_probes())
        if self.is_opening and not self.names.session:
            probes.append(Probe(self.restart_mark(self.opening), RESTARTS))
        return probes + self._probes_without_user()

    def _id_probes(self) -> list[Probe]:
        stored = filter(None, (*self._request.references[:-3:-1], self._request.compaction))
        marks = []
        for index in self._replies:
            for call in self._turns[index].calls[:1]:
                if is_telling(call.id):  # also in a run that had no user so far
                    marks += [id_mark(scope, call.id) for scope in dict.fromkeys((self._user_scope, self.scope))]
        return list(map(Probe, [id_mark(self.scope, id) for id in stored] + marks))

    def _probes_for_a_person(self, spoken: Turn) -> list[Probe]:
        """What many conversations share identifies none of them, so each probe needs words that only one has had."""
        turns, whole = self._history.turns, self._transcript_probes()
        self._turns = turns
        tails = {at: self._tail_marks(at, turns[at].text, turns[at].calls) for at in self._replies}
        asked = {at: turns[at - 1] for at in self._replies if tails[at] and telling_edits(turns[at - 1])}
        found = [
            Probe(mark, WEAK_USES, 120, "none", unless_shared=self._said_mark(spoken.text))
            for mark in self._repeat_marks()
        ]
        found += [Probe(mark, if_shared="none") for mark in self.unanswered_marks(back=1)]
        # Programs do repeat each other, and of such twins either may stand for the other.
        if sum(telling_edits(turn) > 1 for turn in asked.values()) > 2:
            found += map(Probe, whole)
        if user_print(spoken) in (
            user_print(turn) for turn in turns if turn.role == "user" and turn.item != spoken.item
        ):
            latest = tails[self._replies[0]][:1] if len(spoken.text) > _HARNESS_CHARS else []
            found += [Probe(mark, 1, typing_seconds(spoken)) for mark in whole + latest]
        for at, turn in sorted(asked.items(), key=lambda each: -telling_edits(each[1])):
            own = Probe("", 1 + telling_edits(turn), 0, "untaken", unless_shared=self._said_mark(turn.text))
            found += [replace(own, key=mark, is_decisive=len(tails) == 1) for mark in whole[:1]]
            found.append(replace(own, key=tails[at][0], max_uses=own.max_uses * (1 + (len(tails) > 1))))
        if len(turns) > 2 * len(tails) + 2:  # their own words may lie further back
            longest = max(
                (turn for turn in turns[: min(tails)] if turn.role == "user"),
                key=lambda turn: len(turn.text),
                default=spoken,
            )
            if edits := telling_edits(longest):
                found.append(Probe(whole[0], 1 + edits, 0, "untaken", unless_shared=self._said_mark(longest.text)))
        found += self._probes_without_user() if self._replies[0] in asked else []
        for at in self._replies:  # the reply, if it is not canned
            marks = [*whole, *tails[at], *self._first_line_probes()] if at == self._replies[0] else tails[at]
            uses, said = WEAK_USES if len(tails) > 2 else 1, self._said_mark(_opening_words(turns[at].text))
            found += [Probe(mark, uses, 0, "none", unless_shared=said, is_decisive=True) for mark in marks]
        return found

    def unanswered_marks(self, back: int = 0) -> list[str]:
        """For a client that keeps a refused turn, and sends the person's next one after it."""
        last = [turn for turn in self._turns[-6:] if turn.role != "system"][-2 - back :][:2]
        if not self._spoken or len(last) < 2 or last[1].role != "user" or not telling_edits(last[1]):
            return []
        return [BY_RETRY + digest(self._text_scope, last[0].text[-1000:], last[1].text)]

    def _said_mark(self, text: str) -> str:
        return SAID + digest(self._text_scope, text)

    def _repeat_marks(self) -> list[str]:
        """For regenerating the reply to a person's first words of their own, which nothing before them can find."""
        is_early = self._spoken and telling_edits(self._spoken) and len(self._history.items) <= _EARLY_ITEMS
        return [BY_REPEAT + self._transcript_mark(0, b"")[1:]] if is_early else []

    def _probes_without_user(self) -> list[Probe]:
        """For a history whose earlier requests named no user, or whose marks are from format 1."""
        if self._user_scope == self.scope:
            return []
        anonymous = Recogniser(self._request, self.scope, Names())
        return [Probe(mark, 1, 0, "none") for mark in anonymous._transcript_probes()]

    def _first_line_probes(self) -> list[str]:
        """The client may have cut our reply, or added to it."""
        return [self._transcript_mark(at, b"\1" + _first_line(self._turns[at].text)) for at in self._replies[:1]]

    @property
    def is_impersonal(self) -> bool:
        """Somebody else may well send this very request."""
        return bool(self._spoken) and not any(telling_edits(turn) > 1 for turn in self._turns)

    def marks(self, reply: Reply, *, echoes_ids: bool, is_speech: bool) -> tuple[list[str], list[str]]:
        """(marks that last as long as the conversation, marks that only serve while it is active)"""
        ids = [call.id for call in reply.calls if is_telling(call.id)]
        stored = (*reply.references, *[self._request.session] * self._request.stored_conversation)
        lasting = [id_mark(self._user_scope, id) for id in ids[:8]] + [id_mark(self.scope, id) for id in stored]
        if (ids and echoes_ids) or reply.is_compaction:
            return lasting, []
        asked = self._spoken or (self._turns[-1] if self.is_opening and self._turns else None)
        if asked and is_speech:
            lasting += [*self._repeat_marks(), self._said_mark(_opening_words(reply.text))]
            lasting += [self._said_mark(asked.text)] if telling_edits(asked) else []
        lasting.append(self._transcript_mark(0, _squeezed(reply.text) + _names(reply.calls) + _arguments(reply.calls)))
        if reply.text.strip():
            lasting.append(self._transcript_mark(0, b"\1" + _first_line(reply.text)))
        tails = self._tail_marks(0, reply.text, reply.calls)
        return (lasting + tails, []) if is_speech else (lasting, tails)  # a person may take long to answer

    def _transcript_mark(self, end: int, rest: bytes) -> str:
        """Of the turns before `end`, counted back from the last, and more; whatever their roles, spacing or bounds."""
        turns = len(self._history.turns) + end
        if turns < self._hashed_turns:
            self._hashed, self._hashed_turns = sha256(self._text_scope.encode()), 0
        for turn in self._history.turns[self._hashed_turns : turns]:
            self._hashed.update(_squeezed(turn.text) + _names(turn.calls))
        self._hashed_turns = turns
        whole = self._hashed.copy()
        whole.update(rest)
        return BY_TEXT + whole.hexdigest()[:24]

    def _transcript_probes(self) -> list[str]:
        """Our reply may end with a turn, or wherever the client began to add to one."""
        marks: list[str] = []
        for index in sorted(self._replies[:2] or [-1] * bool(self._turns)):
            turn, own = self._turns[index], list[str]()
            if turn.role == "assistant":
                own.append(
                    self._transcript_mark(index, _squeezed(turn.text) + _names(turn.calls) + _arguments(turn.calls))
                )
            own += [self._transcript_mark(index, _squeezed(turn.text[:cut])) for cut in _cuts(turn.text)]
            marks = own + marks
        return list(dict.fromkeys(marks))

    def _tail_marks(self, index: int, text: str, calls: Sequence[ToolCall]) -> list[str]:
        said = reply_start(text, calls)
        if not said or index == -len(self._turns):
            return []
        spoken = said.decode(errors="ignore")
        marks = [BY_TAIL + digest(self._text_scope, _squeezed(self._turns[index - 1].text[-1000:]).decode(), spoken)]
        if len(said) >= 20:  # for a client that keeps only the task and the latest step
            marks.append(BY_TAIL + digest(self._text_scope, spoken, self._task[:2000]))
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
    labels = OBSERVATION.finditer(text, max(0, len(text) - END_CHARS)) if len(cuts) > 6 or start else ()
    observed = [label.start() for label in labels]
    return sorted({*cuts[-6:], *observed[-3:]}, reverse=True)
