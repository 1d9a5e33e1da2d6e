"""Fingerprints of actions and results, blind to what changes without meaning anything."""

import re
from array import array
from collections.abc import Sequence
from zlib import crc32

import msgspec

from proxy.core.chat import ToolCall, Turn
from proxy.core.json import parse_reply
from proxy.runs.state import ActionPrint
from proxy.runs.steps import OBSERVATION

SAMPLED_WORDS = 24
_SHORT = 600  # characters: only a result this short, or the two ends of a longer one, is read for its meaning
_INCIDENTAL_TIMES = 160  # bytes
_END = 400
_COMPARED = 2000
_sorted_json = msgspec.json.Encoder(order="sorted").encode

# Chinese, Japanese and Thai have no spaces, so there each character is a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_WORDS_ONLY = bytes(byte if chr(byte).isalnum() or byte == ord("_") else 32 for byte in range(256)).lower()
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
_VALUE = rb"[\"']? ?[:= ] ?[\"']?[\w.:-]{1,80}"
# One pattern for each start, as the engine finds a literal start many times faster than a choice of them.
_VOLATILE_FIELDS = [
    re.compile(start + _VALUE)
    for start in (
        rb"req(?:uest)?[ _-]?id", rb"trace[ _-]?id", rb"span[ _-]?id", rb"correlation[ _-]?id", rb"timestamp",
        rb"elapsed\w{0,8}", rb"duration\w{0,8}", rb"latency\w{0,8}", rb"took\w{0,4}",
    )
] + [re.compile(rb"req_[0-9a-z]{6,80}")]  # fmt: skip
_FAILURE = re.compile(
    r"(?:error|exception)s?\b|\b(?:traceback|fail(?:ed|ure|s)?|fatal|invalid|denied|forbidden|unauthori[sz]ed|refused"
    r"|unable|unknown|unavailable|cannot|can't|couldn't|doesn't|missing|timeout|timed out|incorrect|not success\w{0,8}"
    r"|malformed|illegal|unexpected|unsupported|unrecogni[sz]ed|undefined|rejected|aborted|exceeded|expired|blocked"
    r"|erreur|introuvable|fehler|erro|errore|ошибка)\b"
    r"|错误|錯誤|失败|失敗|异常|无法|無法|无效|未找到|找不到|不存在|エラー|오류|실패"
)
# These mean a miss only where nothing speaks of success.
_MISS = re.compile(
    r"\b(?:not|no|nothing|aucune?|keine?|nicht|não|nessun\w?|не|ничего)\b|没有|沒有|ません|없"
    r"|(?:results|items|hits|matches|documents|data|rows)[\"']?: ?\[\]"
)
_ALL_IS_WELL = re.compile(
    r"\b(?:no|0|without) (?:errors?|output|failures?|failed|issues|problems|warnings|violations|conflicts)"
    r"""|errors?["']?: ?(?:null|none|false|0|\[\]|"")"""
)
_SUCCESS = re.compile(r"\b(?:success\w{0,8}|succeeded|(?:has|have) been)\b|成功|성공")
_BRIEF_SUCCESS = re.compile(
    r"\b(?:ok|okay|done|true|complete|sent|written|wrote|set|\w{2,20}(?<!e)ed)\b|完成|完了|已|ました|완료"
)
_BRIEF_WORDS = 20


def canonical(text: str) -> bytes:
    """Without regard to the order of JSON keys, or to spacing."""
    raw = text.encode()
    if raw[:1] in (b"{", b"[") and (value := parse_reply(raw)) is not None:
        raw = _sorted_json(value)
    return raw


def steady(result: str) -> bytes:
    """Without times, durations and request ids. In a long result we look for them only at its two ends."""
    raw = canonical(result)
    if len(raw) <= 2 * _SHORT:
        return _without_noise(raw)
    start, end = _line_end(raw, _END), _line_end(raw, len(raw) - _END)
    return b"".join((_without_noise(raw[:start]), raw[start:end], _without_noise(raw[end:])))


def _line_end(raw: bytes, at: int) -> int:
    """So that a longer or shorter time before it moves no text across the cut."""
    return max(at, raw.find(b"\n", at, at + _END // 2))


def _without_noise(raw: bytes) -> bytes:
    lowered = raw.lower()
    for pattern in _VOLATILE_FIELDS:
        if pattern.search(lowered):
            raw = lowered = pattern.sub(b"", lowered)
    return _VOLATILE.sub(b"", raw)


def _squeezed_hash(raw: bytes) -> int:
    return crc32(raw.translate(None, b" \t\r\n")) or 1


def words(text: str) -> list[bytes]:
    """In lower case, without punctuation."""
    if text.isascii():
        return text.encode().translate(_WORDS_ONLY).split()
    return [word.encode() for word in _WORD.findall(text.lower())]


def _hashes(text: str) -> list[int]:
    return [crc32(word) & 0xFFFF for word in words(text)]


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
    # Times and ids in arguments stay: they may be what the agent is working through.
    whole = _spelled_out(calls)
    return ActionPrint(_squeezed_hash(whole), _sample(whole[:_COMPARED].decode(errors="ignore")), _sample(thought))


def result_text(turn: Turn) -> str:
    text = turn.text.strip()
    label = OBSERVATION.match(text)
    return text[label.end() :].lstrip() if label else text


def result_print(results: Sequence[bytes]) -> int:
    """Of steady results, in any order."""
    return crc32(array("I", sorted(map(_squeezed_hash, results))))


def _ends(results: Sequence[str]) -> str:
    text = "\n".join(results)
    return text if len(text) <= _SHORT else f"{text[:100]}\n{text[-100:]}"


def is_error(results: Sequence[str]) -> bool:
    """An error, or a search that found nothing."""
    ends = _ends(results).lower()
    if not (_FAILURE.search(ends) or _MISS.search(ends)):
        return False
    ends = _ALL_IS_WELL.sub("", ends)
    return bool(_FAILURE.search(ends) or (_MISS.search(ends) and "success" not in ends))


def answer_print(results: Sequence[str], steady_results: Sequence[bytes]) -> int:
    """For comparing the results of different calls. In a short one, a time may be the very thing asked for."""
    is_short = sum(map(len, steady_results)) < _INCIDENTAL_TIMES
    return result_print([canonical(result) for result in results] if is_short else steady_results)


def error_print(results: Sequence[bytes], calls: Sequence[ToolCall], action: ActionPrint) -> int:
    """Of steady results, without the words that echo the action."""
    text, said = b"\n".join(results), _spelled_out(calls)[: 4 * _COMPARED].decode(errors="ignore")
    if len(text) > 2 * _SHORT:  # too long to take apart word by word
        for word in sorted(set(_WORD.findall(said[:_SHORT])), key=lambda word: (-len(word), word))[:12]:
            text = text.replace(word.encode(), b"") if len(word) > 2 else text
        return _squeezed_hash(text)
    echoes = {*array("H", action.words), *_hashes(said)}
    return crc32(array("H", [word for word in _hashes(text.decode(errors="ignore")) if word not in echoes])) or 1


def is_acknowledgement(result: str) -> bool:
    """Such as "ok" or no output: the same for every item of a batch, and no sign of being stuck."""
    if len(result) > _SHORT:
        return False
    text = _TAG.sub(" ", result.lower())
    count = len(words(text))
    is_bare = count <= 3 and len(text.split()) <= 2
    return bool(is_bare or _SUCCESS.search(text) or (count <= _BRIEF_WORDS and _BRIEF_SUCCESS.search(text)))
