"""A step's result, as the fingerprints by which it is compared with earlier ones."""

import re
from array import array
from collections.abc import Sequence
from zlib import crc32

from msgspec import Struct

from proxy.core.chat import Turn
from proxy.runs import noise
from proxy.runs.abridge import abridged
from proxy.runs.fingerprints import canonical, squeezed_hash, word_hashes
from proxy.runs.meaning import FAILURES, SHORT, Meaning, meaning_of
from proxy.runs.state import EdgeLine
from proxy.runs.steps import OBSERVATION

MANY_LINES = 10
_SAMPLED_LINES, _THOROUGH_LINES = 16, 64
_READ_FOR_LINES = 32_000  # bytes
_INCIDENTAL_NOISE = 160  # bytes: in a shorter result, a time or an id may be the very thing asked for
_QUOTED = re.compile(rb"['`][\w./ -]{0,200}?(\w{1,80})['`]")


class Result(Struct, frozen=True):
    meaning: Meaning
    whole: int  # without noise
    answer: int  # for comparing the results of different calls
    shape: int  # without any number, or the first and last of many lines
    error: int  # of a failure, without the words that echo its call; else 0
    blames_call: bool  # it is a failure that quotes a name from its call
    lines: dict[int, bytes]  # those with the lowest hashes, which two like texts share
    is_sampled: bool  # it has more lines than those
    has_numbers: bool
    size: int  # bytes; media count as long
    edges: tuple[EdgeLine, ...]

    @property
    def is_short(self) -> bool:
        return self.size <= SHORT


def result_text(turn: Turn) -> str:
    text = abridged(turn.text).strip()
    label = OBSERVATION.match(text)
    return text[label.end() :].lstrip() if label else text


def read_result(
    turns: Sequence[Turn], beside: Sequence[Turn], echoes: set[int], edges: Sequence[EdgeLine],
    *, is_thorough: bool, is_other_call: bool,
) -> Result:  # fmt: skip
    """`echoes`: the words of its call. `edges`: of the result before."""
    texts = [result_text(turn) for turn in turns]
    meaning = meaning_of("\n".join(texts), is_flagged=any([turn.failed for turn in turns]))
    raws = [canonical(text) for text in texts] + [abridged(turn.text).strip().encode() for turn in beside if turn.text]
    steady = [noise.steady(raw, is_thorough=is_thorough) for raw in raws]
    edges = noise.edge_lines(b"\n".join(steady), edges, is_other_call=is_other_call)
    tells_progress = meaning in ("pending", "done")
    steady = [noise.without_banners(each, edges, tells_progress=tells_progress) for each in steady]
    media = [b"%d" % crc32(each.data.encode()) for turn in (*turns, *beside) for each in turn.media]
    text = b"\n".join(sorted(steady))
    whole = _in_any_order([*steady, *media])
    lines = text[-_READ_FOR_LINES:].replace(b"\\n", b"\n").replace(b',"', b"\n").split(b"\n")
    by_hash = dict(zip(map(crc32, lines), lines, strict=True))
    kept = sorted(by_hash)[: _THOROUGH_LINES if is_thorough else _SAMPLED_LINES]
    inside = text.partition(b"\n")[2].rpartition(b"\n")[0] if text.count(b"\n") > MANY_LINES else text
    wording = inside.translate(None, noise.DIGITS)
    is_failure = meaning in FAILURES
    return Result(
        meaning="content" if media and meaning in ("done", "receipt") else meaning,
        whole=whole,
        answer=_in_any_order([*raws, *media]) if len(text) < _INCIDENTAL_NOISE else whole,
        shape=crc32(b"".join([wording.translate(None, b" \t\r\n"), *media])),
        error=_error_print(text, echoes, media) if is_failure else 0,
        blames_call=is_failure
        and not echoes.isdisjoint(word_hashes(b" ".join(_QUOTED.findall(text, 0, SHORT)).decode())),
        lines={key: by_hash[key] for key in kept} | {crc32(each): each for each in media},
        is_sampled=len(by_hash) > len(kept) or len(text) > _READ_FOR_LINES,
        has_numbers=len(wording) < len(inside),
        size=len(text) + (SHORT + 1) * len(media),
        edges=edges,
    )


def _in_any_order(results: Sequence[bytes]) -> int:
    return crc32(array("I", sorted(map(squeezed_hash, results))))


def _error_print(text: bytes, echoes: set[int], media: Sequence[bytes]) -> int:
    if len(text) > 8 * SHORT:  # too long to take apart word by word
        return squeezed_hash(b"".join([text, *media]))
    own = [word for word in word_hashes(text.decode(errors="ignore")) if word not in echoes]
    return crc32(b"".join(media), crc32(array("H", own))) or 1
