"""Guards read only the two ends of a very long text, since one pattern's search holds up every thread."""

from zlib import crc32

END_CHARS = 100_000
_TO_LINE_END = 1000


def abridged(text: str) -> str:
    """A hash stands for the middle, so texts that differ only there still differ."""
    if len(text) <= 3 * END_CHARS:
        return text
    # At line ends, so that a longer or shorter time before a cut moves no text across it.
    start, stop = (max(at, text.find("\n", at, at + _TO_LINE_END)) for at in (END_CHARS, len(text) - END_CHARS))
    middle = 0
    for at in range(start, stop, END_CHARS):
        middle = crc32(text[at : min(at + END_CHARS, stop)].encode(), middle)
    return f"{text[:start]}\n{middle}\n{text[stop:]}"
