"""Fingerprints of actions and results, blind to what changes without meaning anything."""

import re
from array import array
from collections.abc import Sequence
from zlib import crc32

import msgspec

from proxy.apis.body import parse_reply
from proxy.apis.view import ToolCall, Turn
from proxy.conversation.memory import ActionPrint
from proxy.conversation.steps import OBSERVATION

SAMPLED_WORDS = 24
_SHORT = 600  # characters: only a result this short, or the two ends of a longer one, is read for its meaning
_COMPARED = 2000
_sorted_json = msgspec.json.Encoder(order="sorted").encode

# Chinese, Japanese and Thai have no spaces, so there each character is a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_TAG = re.compile(r"</?[a-z_]{1,30}>")
_VOLATILE = re.compile(
    rb"[0-9](?:(?<![0-9][0-9])(?:"
    rb"[0-9]{3}[-/][0-9][0-9][-/][0-9][0-9][T ][0-9][0-9]:[0-9:.,+Z-]{2,24}"  # a date with a time
    rb"|[0-9]?:[0-9][0-9]:[0-9][0-9](?:[.,][0-9]{1,9})?"
    rb"|(?<=1)[6-9][0-9]{8}(?:[0-9]{3})?(?:\.[0-9]{1,9})?(?![0-9])"  # seconds since 1970
    rb"|[0-9]{0,8}(?:\.[0-9]{1,9})? ?"
    rb"(?:[mun]?s|secs?|(?:milli)?seconds?|\xc2\xb5s|(?:\xe6\xaf\xab)?\xe7\xa7\x92)(?![a-zA-Z])"
    rb"|x[0-9a-f]{8,16}))"  # a memory address
)
_VOLATILE_FIELD = re.compile(
    rb"(?:(?:req(?:uest)?|trace|span|correlation)[ _-]?id|timestamp|elapsed\w{0,8}|duration\w{0,8}|latency\w{0,8}"
    rb"|took\w{0,4}|nonce)[\"']? ?[:= ] ?[\"']?[\w.:-]{1,80}|\breq_\w{6,80}",
    re.IGNORECASE,
)
_FIELD_HINTS = (b"req", b"trace", b"span", b"correl", b"stamp", b"elaps", b"durat", b"latenc", b"took", b"nonce")
_SETBACK = re.compile(
    r"\b(?:\w{0,40}(?:error|exception)|traceback|fail(?:ed|ure|s)?|fatal|invalid|denied|forbidden|unauthori[sz]ed|refused"
    r"|unable|unknown|unavailable|cannot|can't|couldn't|doesn't|not|no|nothing|missing|timeout|timed out|incorrect"
    r"|erreur|aucune?|introuvable|fehler|keine?|nicht|erro|não|errore|nessun\w?|ошибка|не|ничего)\b"
    r"|错误|錯誤|失败|失敗|异常|无法|無法|无效|没有|沒有|未找到|找不到|不存在|エラー|ません|オラー|오류|실패|없"
)
_NO_SETBACK = re.compile(
    r"""\b(?:no|0|without) (?:errors?|output|failures?|failed)|errors?["']?: ?(?:null|none|false|0|\[\]|"")"""
)
_SUCCESS = re.compile(
    r"\b(?:ok|okay|done|true|success\w{0,8}|succeeded|complete|sent|written|wrote|set|\w{2,20}(?<!e)ed)\b"
    r"|成功|完成|完了|已|ました|완료|성공"
)


def canonical(text: str) -> bytes:
    """Without regard to the order of JSON keys, or to spacing."""
    raw = text.encode()
    if raw[:1] in (b"{", b"[") and (value := parse_reply(raw)) is not None:
        raw = _sorted_json(value)
    return raw


def _steady(raw: bytes, *, times: bool) -> int:
    lowered = raw.lower()
    if any(hint in lowered for hint in _FIELD_HINTS):
        raw = _VOLATILE_FIELD.sub(b"", raw)
    if times:
        raw = _VOLATILE.sub(b"", raw)
    return crc32(raw.translate(None, b" \t\r\n")) or 1


def _hashes(text: str) -> list[int]:
    return [crc32(word.encode()) & 0xFFFF for word in _WORD.findall(text.lower())]


def _sample(text: str) -> bytes:
    """The lowest hashes, which two like texts share in proportion to their words."""
    return array("H", sorted(set(_hashes(text[:_COMPARED])))[:SAMPLED_WORDS]).tobytes() if text else b""


def likeness(one: bytes, other: bytes) -> float:
    first, second = set(array("H", one)), set(array("H", other))
    lowest = sorted(first | second)[:SAMPLED_WORDS]
    return sum(word in first and word in second for word in lowest) / len(lowest) if lowest else 0


def only_adds(before: bytes, after: bytes) -> bool:
    """Whether the later text keeps every word of the earlier one. A batch swaps one item for the next instead."""
    earlier, later = set(array("H", before)), set(array("H", after))
    return len(later) < SAMPLED_WORDS and earlier < later


def _spelled_out(calls: Sequence[ToolCall]) -> bytes:
    return b"\n".join(sorted(b"%s %s" % (call.name.encode(), canonical(call.arguments)) for call in calls))


def action_print(thought: str, calls: Sequence[ToolCall]) -> ActionPrint:
    # Times in arguments stay: an agent that walks through a log hour by hour is making progress.
    whole = _spelled_out(calls)
    names = " ".join(sorted({call.name for call in calls}))
    words = _sample(whole[:_COMPARED].decode(errors="ignore"))
    return ActionPrint(_steady(whole, times=False), crc32(names.encode()), words, _sample(thought))


def result_text(turn: Turn) -> str:
    text = turn.text.strip()
    label = OBSERVATION.match(text)
    return text[label.end() :].lstrip() if label else text


def result_print(results: Sequence[str]) -> int:
    return crc32(array("I", sorted(_steady(canonical(text), times=True) for text in results)))


def _gist(results: Sequence[str]) -> str:
    text = "\n".join(results)
    return text if len(text) <= _SHORT else f"{text[:100]}\n{text[-100:]}"


def is_setback(results: Sequence[str]) -> bool:
    """An error, or a search that found nothing."""
    gist = _gist(results).lower()
    return bool(_SETBACK.search(gist) and _SETBACK.search(_NO_SETBACK.sub("", gist)))


def setback_print(results: Sequence[str], calls: Sequence[ToolCall], action: ActionPrint) -> int:
    echoes = set(array("H", action.words))
    echoes.update(_hashes(_spelled_out(calls)[: 4 * _COMPARED].decode(errors="ignore")))
    text = "\n".join(results)
    if len(text) > 4 * _COMPARED:
        return 0
    steady = _VOLATILE.sub(b"", _VOLATILE_FIELD.sub(b"", canonical(text))).decode(errors="ignore")
    return crc32(array("H", [word for word in _hashes(steady) if word not in echoes])) or 1


def is_acknowledgement(results: Sequence[str]) -> bool:
    """Such as "ok" or no output: the same for every item of a batch, and no sign of being stuck."""
    for result in results:
        text = _TAG.sub(" ", result[: _SHORT + 1].lower())
        if len(result) > _SHORT or not (
            (len(text.split()) <= 2 and len(_WORD.findall(text)) <= 3) or _SUCCESS.search(text)
        ):
            return False
    return True
