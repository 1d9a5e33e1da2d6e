"""Fingerprints of words and actions."""

import re
from array import array
from collections.abc import Sequence
from zlib import crc32

import msgspec

from proxy.core.chat import ToolCall
from proxy.core.json import parse_inner
from proxy.runs.state import ActionPrint, Purpose
from proxy.runs.steps import Action

SAMPLED_WORDS = 24
_COMPARED = 2000
_sorted_json = msgspec.json.Encoder(order="sorted").encode

# Chinese, Japanese and Thai have no spaces, so there each character is a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_WORDS_ONLY = bytes(byte if chr(byte).isalnum() or byte == ord("_") else 32 for byte in range(256)).lower()
HANDOFF_NAME = re.compile(r"transfer|hand_?off|delegate|escalate|route|switch", re.IGNORECASE)
_OPTION = re.compile(r" --?[a-zA-Z][\w-]{0,40}")
_NOTE_NAME = re.compile(r"think|todo_?write|update_plan", re.IGNORECASE)
_WAIT_NAME = re.compile(r"wait|poll|watch|sleep", re.IGNORECASE)


def canonical(text: str) -> bytes:
    """Without regard to the order of JSON keys, or to spacing."""
    value = parse_inner(text) if text.startswith(("{", "[")) else None
    return text.encode() if value is None else _sorted_json(value)


def squeezed_hash(raw: bytes) -> int:
    return crc32(raw.translate(None, b" \t\r\n")) or 1


def words(text: str) -> list[bytes]:
    """In lower case, without punctuation."""
    if text.isascii():
        return text.encode().translate(_WORDS_ONLY).split()
    return [word.encode() for word in _WORD.findall(text.lower())]


def word_hashes(text: str) -> list[int]:
    return [crc32(word) & 0xFFFF for word in words(text)]


def _sample(hashes: list[int]) -> bytes:
    """The lowest, which two like texts share in proportion to their words."""
    return array("H", sorted(set(hashes))[:SAMPLED_WORDS]).tobytes()


def likeness(one: bytes, other: bytes) -> float:
    first, second = set(array("H", one)), set(array("H", other))
    lowest = sorted(first | second)[:SAMPLED_WORDS]
    return sum(word in first and word in second for word in lowest) / len(lowest) if lowest else 0


def _spelled_out(calls: Sequence[ToolCall]) -> bytes:
    return b"\n".join(sorted(b"%s %s" % (call.name.encode(), canonical(call.arguments)) for call in calls))


def action_print(action: Action) -> ActionPrint:
    # Times and ids in arguments stay: they may be what the agent is working through.
    whole = _spelled_out(action.calls)
    start = whole[:_COMPARED].decode(errors="ignore")
    own, thought = word_hashes(start), word_hashes(action.thought[:_COMPARED])
    options = crc32("".join(_OPTION.findall(start)).encode())
    return ActionPrint(squeezed_hash(whole), _sample(own), _sample(thought), _purpose(action, start), options, len(own))


def _purpose(action: Action, spelled: str) -> Purpose:
    name = action.calls[0].name
    if action.is_speech:
        return "speech"
    if _WAIT_NAME.search(name):
        return "wait"
    if _NOTE_NAME.search(name):
        return "note"
    if HANDOFF_NAME.search(name):
        return "handoff"
    return "sleep" if "sleep" in spelled or "wait" in spelled else ""
