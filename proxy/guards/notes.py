"""Notes to the model. Each goes at the end of a request, and in that same place in the thread's later requests.

The state keeps no words, so a note is written again from the policy and the history, and checked against its checksum.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from zlib import crc32

from msgspec import Raw
from msgspec.structs import replace

from proxy.apis.api import ConversationApi
from proxy.apis.request import Request
from proxy.core.chat import ToolCall, Turn
from proxy.core.json import Json
from proxy.guards.verdict import Run, Verdict
from proxy.policy.schema import Notes
from proxy.runs.state import Note, SentNotes
from proxy.runs.steps import read_action, spelled

MOST_KEPT = 128  # requests' notes; then the older half is let go at once, which costs the prompt cache once
_MOST_QUOTABLE = 16
_WARNINGS = {
    "budget": "{:.0%} of the budget for this task is spent. Plan to finish soon.",
    "steps": "{:.0%} of the steps allowed for this task are used. Plan to finish soon.",
}


def has_place(request: Request) -> bool:
    api, end = request.api, len(request.history.items)
    return isinstance(api, ConversationApi) and api.place_note(request, request.history.values(), end, "") is not None


def attach(run: Run, verdict: Verdict) -> Verdict:
    if not (verdict.notes or verdict.state.notes):
        return verdict
    request, end, wording = run.request, len(run.request.history.items), run.rules.loops.notes
    earlier = verdict.state.notes[-MOST_KEPT // 2 :] if len(verdict.state.notes) > MOST_KEPT else verdict.state.notes
    texts = {sent: text for sent in earlier if sent.items < end and (text := _written_again(request, sent, wording))}
    verdict = verdict.acted("notes-kept") if texts else verdict
    if verdict.notes:
        action = verdict.step.action if verdict.step else None
        text = _words(verdict.notes, wording, action.calls[0] if action else None)
        texts[SentNotes(end, verdict.notes, _checksum(request, end, text))] = text
    noted = _with_texts(verdict.request, {sent.items: text for sent, text in texts.items()})
    return replace(verdict.with_state(notes=tuple(texts)), request=noted)


def with_note(request: Request, text: str) -> Request | None:
    """For a question of our own, which no later request continues. None where a note has no place."""
    return _with_texts(request, {len(request.history.items): text}) if has_place(request) else None


def _words(notes: Sequence[Note], wording: Notes, repeated: ToolCall | None) -> str:
    return " ".join(
        _WARNINGS[note.kind].format(note.share)
        if note.kind in _WARNINGS
        else f"{getattr(wording, note.kind, '').replace('{action}', _quoted(repeated))} {wording.advice}".strip()
        for note in notes
    )


def _quoted(call: ToolCall | None) -> str:
    if call is None:
        return "your last call"
    text = " ".join(spelled(call)[:400].split())
    return f"`{text[:160]}…`" if len(text) > 160 else f"`{text}`"


def _written_again(request: Request, sent: SentNotes, wording: Notes) -> str | None:
    """None if the client has changed that part of its history, or the policy its words."""
    start = _checksum(request, sent.items, "")
    calls = islice(_latest_calls(request, sent.items), _MOST_QUOTABLE)
    texts = (_words(sent.notes, wording, call) for call in (*calls, None))
    return next((text for text in texts if crc32(text.encode(), start) == sent.checksum), None)


def _latest_calls(request: Request, end: int) -> Iterator[ToolCall]:
    replies = (turn for turn in _turns_back_from(request, end) if turn.role == "assistant")
    for turn in islice(replies, 2):
        yield from read_action(turn.text, turn.calls).calls


def _turns_back_from(request: Request, end: int) -> Iterator[Turn]:
    """Those of the first `end` items, without system turns."""
    turns = request.turns
    places = reversed(range(bisect_left(turns, end, key=lambda turn: turn.item)))
    return (turns[at] for at in places if turns[at].role != "system")


def _last_turn(request: Request, end: int) -> Turn:
    return next(_turns_back_from(request, end), Turn("user", ""))


def _checksum(request: Request, end: int, text: str) -> int:
    turn = _last_turn(request, end)
    return crc32(f"{turn.role} {turn.call_id or turn.text}{text}".encode())


def _with_texts(request: Request, texts: Mapping[int, str]) -> Request:
    """Each is keyed by the number of items that come before it."""
    if not texts or not isinstance(request.api, ConversationApi):
        return request
    history = request.history.values()
    items: list[Json | Raw] = list(request.history.items)
    for end in sorted(texts, reverse=True):
        note = f"[Note from the system: {texts[end]}]"
        # One growing ReAct message ends in the label that the model is to continue from.
        last_line = _last_turn(request, end).text.rstrip().rpartition("\n")[2]
        if re.fullmatch(r"\w{1,16} ?\d{0,4}[:：]", last_line):
            note += f"\n{last_line}"
        if splice := request.api.place_note(request, history, end, note):
            items[splice.start : splice.end] = [splice.item]
    return request.api.with_history(request, items)
