"""What a caller says of its own conversation, thread and user."""

import re
from collections.abc import Mapping
from hashlib import sha256

from msgspec import Struct

from proxy.apis.request import Request
from proxy.core.json import as_dict, as_text, parse_inner
from proxy.core.tags import Tags, tags_text
from proxy.runs.conversation import MAIN

SESSION_HEADERS = (
    "x-conversation-id", "x-session-id", "x-litellm-session-id", "helicone-session-id", "x-claude-code-session-id",
    "session_id", "session-id",
)  # fmt: skip
# For each agent, the headers of a thread and of its parent. Without a parent, only Claude Code's is a sub-agent.
_THREAD_HEADERS = (
    ("x-loopfuse-thread", "x-loopfuse-parent-thread"),
    ("x-claude-code-agent-id", "x-claude-code-parent-agent-id"),
    ("thread-id", "x-codex-parent-thread-id"),
    ("x-session-id", "x-parent-session-id"),
    ("x-opencode-session-id", "x-opencode-parent-session-id"),
)
_PLAIN_THREAD = re.compile(r"[\w.:@-]{1,64}", re.ASCII)


class Names(Struct, frozen=True, gc=False):
    session: str = ""
    thread: str = ""
    parent: str = ""  # given for a sub-agent
    own_session: str = ""  # of a sub-agent whose children will name it, and not the conversation, as their session
    user: str = ""  # all that tells one end user from another

    @property
    def traits(self) -> dict[str, str]:
        """A hash of each tag, and one of the body's ids of its user."""
        tags, _, ids = self.user.partition("\0")
        pairs = [*(pair.partition("=")[::2] for pair in tags.split(",")), ("", ids)]
        return {name: sha256(value.encode(errors="replace")).hexdigest()[:12] for name, value in pairs if value}


def read_names(headers: Mapping[str, str], request: Request, key: str, tags: Tags) -> Names:
    fields = request.body.fields
    user_id = as_text(as_dict(fields.get("metadata")).get("user_id"))
    session = next(filter(None, map(headers.get, SESSION_HEADERS)), "") or request.session
    if not session and user_id.startswith("{"):
        session = as_text(as_dict(parse_inner(user_id)).get("session_id"))
    who = [tags_text(tags)[1:-1], as_text(fields.get("user")), as_text(fields.get("safety_identifier")), user_id]
    user = "\0".join(who).rstrip("\0")
    for thread_header, parent_header in _THREAD_HEADERS:
        if not (thread := headers.get(thread_header)):
            continue
        parent = headers.get(parent_header) or (MAIN if "claude" in thread_header else "")
        if parent and session in ("", thread) and "session" in thread_header:
            return Names(parent, _thread_id(thread, key), _thread_id(parent, key), thread, user)
        if parent or thread_header == "x-loopfuse-thread":
            return Names(session, _thread_id(thread, key), parent and _thread_id(parent, key), "", user)
        if thread_header == "thread-id" and thread == session:
            return Names(session, MAIN, user=user)
    return Names(session, user=user)


def _thread_id(name: str, key: str) -> str:
    """The name itself, if it is safe to store and to send back."""
    return (
        name
        if _PLAIN_THREAD.fullmatch(name) and name != key
        else sha256(name.encode(errors="replace")).hexdigest()[:12]
    )
