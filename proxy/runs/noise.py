"""What changes in a result without meaning anything: ids, clocks, counters and a harness's banners.

Every pattern is anchored or has bounded repeats, so no text can make one backtrack far.
"""

import re
from collections.abc import Sequence
from zlib import crc32

from proxy.runs.state import EdgeLine

DIGITS = b"0123456789"
_END = 300  # bytes; a harness adds its own words at the two ends of a result
_THOROUGH_END = 16_000
_LONGEST_BANNER = 200

_TIME = re.compile(
    rb"[0-9](?:(?<![0-9][0-9])(?:"
    rb"[0-9]{3}[-/][0-9][0-9][-/][0-9][0-9][T ][0-9][0-9]:[0-9:.,+Z-]{2,24}"  # a date with a time
    rb"|[0-9]?:[0-9][0-9]:[0-9][0-9](?:[.,][0-9]{1,9})?"
    rb"|(?<=1)[6-9][0-9]{8}(?:[0-9]{3})?(?:\.[0-9]{1,9})?(?![0-9])"  # seconds since 1970
    rb"|[0-9]{0,8}(?:\.[0-9]{1,9})? ?"
    rb"(?:[mun]?s|secs?|(?:milli)?seconds?|\xc2\xb5s|(?:\xe6\xaf\xab)?\xe7\xa7\x92)(?![a-zA-Z])"
    rb"|x[0-9a-f]{8,16}"  # a memory address
    rb"|[0-9,]{0,12}(?:st|nd|rd|th)? (?:times?|attempts?|tokens)\b))"
)
_RANDOM_ID = re.compile(
    rb"(?<![0-9A-Za-z])(?=[A-Za-z]{0,40}[0-9])(?:"
    rb"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
    rb"|(?![0-9]{1,200}\b)[0-9a-f]{6,200}\b"
    rb"|(?=[A-Za-z]{0,40}[0-9]{1,40}[A-Za-z]{1,40}[0-9]|[0-9A-Za-z]{20})[0-9A-Za-z]{8,200})"
)
_FIELD_WORDS = (b"id", b"time", b"elapsed", b"duration", b"latency", b"took", b"token", b"attempt", b"iteration")
_FIELD = re.compile(
    rb"(?:(?:req(?:uest)?|trace|span|correlation|chunk)[ _-]?id|timestamp|(?:elapsed|duration|latency|took|wall.time)"
    rb"\w{0,8})[\"']? ?[:= ] ?[\"']?[\w.:-]{1,80}|(?:tokens|attempt|[\[(<]iteration)\W{1,3}[0-9]{1,12}"
)  # for text in lower case, which is faster than ignoring case
# A harness sets its remarks apart: in brackets or tags, or as a paragraph of one sentence.
_ASIDE = re.compile(
    rb"\A(?:[\[(][^\])\n]{0,80}[\])]|[^\n]{12,200}(?=\n\n))"
    rb"|(?:[\[(<][^\[(\n]{0,200}[\])>]|(?<=\n\n)[^\n]{12,200})\Z"
)
_CLOSERS = (b"]", b")", b">")
_OF_THE_RUN = re.compile(rb"\byou(?:'ve| have)\b|\b(?:spent|budget|cost|calls?|turn)\b", re.IGNORECASE)
_WORDY = re.compile(rb"[A-Za-z\x80-\xff]{3}")


def steady(raw: bytes, *, is_thorough: bool) -> bytes:
    """Without ids and times. They take long to find, so the middle of a result is searched only on demand."""
    end = _THOROUGH_END if is_thorough else _END
    if len(raw) <= 3 * end:
        return _without_ids_and_times(raw)
    start, stop = _line_end(raw, end), _line_end(raw, len(raw) - end)
    return b"".join((_without_ids_and_times(raw[:start]), raw[start:stop], _without_ids_and_times(raw[stop:])))


def _line_end(raw: bytes, at: int) -> int:
    """So that a longer or shorter time before it moves no text across the cut."""
    return max(at, raw.find(b"\n", at, at + _END // 2))


def _without_ids_and_times(raw: bytes) -> bytes:
    if any(map((lower := raw.lower()).__contains__, _FIELD_WORDS)):
        cuts = [0, *[at for field in _FIELD.finditer(lower) for at in field.span()], len(raw)]
        raw = b"".join([raw[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True)])
    return _TIME.sub(b"", _RANDOM_ID.sub(b"", raw)) if len(raw.translate(None, DIGITS)) < len(raw) else raw


def edge_lines(text: bytes, before: Sequence[EdgeLine], *, is_other_call: bool) -> tuple[EdgeLine, ...]:
    """Learns banners: a first or last line that every result has, whatever was called, with other numbers each time."""
    found = []
    for line in _edges(text):
        wording, numbers = crc32(line.translate(None, DIGITS)), crc32(line)
        ticked = [edge for edge in before if edge.wording == wording and edge.numbers != numbers]
        found.append(EdgeLine(wording, numbers, bool(ticked) and (is_other_call or ticked[0].is_banner)))
    return tuple(found)


def _edges(text: bytes) -> list[bytes]:
    first, last = text[:_LONGEST_BANNER].partition(b"\n"), text[-_LONGEST_BANNER:].rpartition(b"\n")
    return [line for line, ended in ((first[0], first[1]), (last[2], last[1])) if ended and not _has_no_number(line)]


def _has_no_number(line: bytes) -> bool:
    return line.translate(None, DIGITS) == line


def without_banners(text: bytes, edges: Sequence[EdgeLine], *, tells_progress: bool) -> bytes:
    """`tells_progress`: its numbers are likely a job's own, so they stay unless they speak of the run itself."""
    lines = _edges(text)
    banners = {edge.wording for edge in edges if edge.is_banner}
    remarks = [line for line in lines if crc32(line.translate(None, DIGITS)) in banners or _OF_THE_RUN.search(line)]
    for end in (text[: _LONGEST_BANNER + 2], text[-_LONGEST_BANNER - 2 :]):
        asides = _ASIDE.findall(end) if end.startswith((b"[", b"(")) or end.endswith(_CLOSERS) or b"\n\n" in end else ()
        remarks += [aside for aside in asides if len(aside) < len(text) and _WORDY.search(aside)]
    for remark in remarks:
        if b"%" not in remark and (not tells_progress or _OF_THE_RUN.search(remark)):
            plain = remark.translate(None, DIGITS)
            if text.startswith(remark):
                text = plain + text[len(remark) :]
            elif text.endswith(remark):
                text = text[: -len(remark)] + plain
    return text
