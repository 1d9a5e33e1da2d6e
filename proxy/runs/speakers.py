"""Whether a user turn is a person's or a machine's."""

import re
from zlib import crc32

from proxy.core.chat import Turn
from proxy.runs.abridge import abridged

_ELEMENT = re.compile(r"<([a-z]+(?:[_-][a-z]+)+)[^<>]{0,200}>", re.IGNORECASE)
_WRAPS_A_PERSON = re.compile(
    r"user_(?:message|query|input|request|prompt|feedback)|human|command|bash-input", re.IGNORECASE
)
_MOST_ELEMENTS = 20
# Harnesses write these outside any tag.
_HARNESS_NOTE = re.compile(
    r"summary of (?:the |our |this )?(?:\w+ )?(?:conversation|steps)|conversation summary|<summary|context checkpoint"
    r"|here is the conversation so far|session is being continued|continue if you have next steps"
    r"|^\W{0,3}\w+ hook (?:feedback|blocking)"
    r"|^\[(?:system|error|automated|note from the system)|<[a-z_-]{0,20}notification>"
)
_LOOKED_AT = 600
_FASTEST_CHARS_A_SECOND = 20
_FASTEST_TURN_SECONDS = 0.5
_GREETING_BYTES = 16
_LONG_BYTES = 40


def is_markup(turn: Turn) -> bool:
    """A notification, a reminder or a note about compaction."""
    text = abridged(turn.text).strip()
    for _ in range(_MOST_ELEMENTS):
        element = _ELEMENT.match(text)
        end = text.find(f"</{element[1]}>") if element else -1
        if not element or end < 0 or _WRAPS_A_PERSON.search(element[1]):
            break
        text = text[end + len(element[1]) + 3 :].lstrip()
        if not text:
            return not turn.media
    return turn.by_agent or bool(_HARNESS_NOTE.search(text[:_LOOKED_AT].lower()))


def user_print(turn: Turn) -> int:
    """A program's "12 steps left" is the same turn whatever its numbers."""
    return crc32(turn.text.encode().translate(None, b" \t\r\n0123456789"))


def typing_seconds(turn: Turn) -> float:
    """The least time in which anyone could have written it."""
    return max(_FASTEST_TURN_SECONDS, min(len(turn.text), 200) / _FASTEST_CHARS_A_SECOND)


def telling_edits(turn: Turn) -> int:
    """How often a person may go back to the reply to these words and still be known by them.

    The shorter they are, the likelier that an app has cached that reply and shows it to everyone.
    """
    size = len(turn.text[:_LONG_BYTES].encode())
    if turn.role == "user" and (size >= _LONG_BYTES or any(map(str.isdigit, turn.text))):
        return 8
    return int(turn.role == "user" and size >= _GREETING_BYTES)
