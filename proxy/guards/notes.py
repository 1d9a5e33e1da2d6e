"""Notes to the model, added to the end of a request."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from proxy.apis.api import ConversationApi
from proxy.apis.request import Request
from proxy.guards.verdict import Run, Verdict


def attach(run: Run, verdict: Verdict) -> Verdict:
    return replace(verdict, request=with_notes(verdict.request, verdict.notes)) if verdict.notes else verdict


def with_notes(request: Request, notes: Sequence[str]) -> Request:
    if not isinstance(request.api, ConversationApi):
        return request
    note, turns = f"[Note from the system: {' '.join(notes)}]", request.history.recent(0)
    # One growing ReAct message ends in the label that the model is to continue from.
    last_line = turns[-1].text.rstrip().rpartition("\n")[2] if turns else ""
    return request.api.with_note(
        request, f"{note}\n{last_line}" if re.fullmatch(r"\w{1,16} ?\d{0,4}[:：]", last_line) else note
    )
