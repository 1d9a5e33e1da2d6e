"""A request's history. Most of it was judged at earlier steps, so only what is read is decoded."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from msgspec import Raw

from proxy.core.chat import Attachment, Turn
from proxy.core.json import parse_parts

ReadTurns = Callable[[list[Any], int], list[Turn]]  # from decoded items, and the index of the first
_FIRST_LOOK = 6  # items: three steps of one call each


class History:
    def __init__(self, items: Sequence[Raw], read_turns: ReadTurns, instructions: Sequence[Turn] = ()) -> None:
        """`instructions` come before the items, from a field of their own."""
        self.items, self._read_turns, self._instructions = items, read_turns, instructions
        self._start = len(items)  # what follows is decoded
        self._values: list[Any] = []
        self._turns: list[Turn] = [] if items else list(instructions)

    def _reach(self, start: int) -> None:
        if start < self._start:
            values = parse_parts(self.items[start : self._start], 2) + self._values
            self._turns = [*(() if start else self._instructions), *self._read_turns(values, start)]
            self._start, self._values = start, values

    def values(self, start: int = 0) -> list[Any]:
        """The items from `start` on, decoded."""
        self._reach(start)
        return self._values[start - self._start :]

    def media(self) -> list[Attachment]:
        return [each for turn in self.turns for each in turn.media]

    def media_of(self, items: Container[int]) -> list[Attachment]:
        """They must have been decoded. The instructions count with the first."""
        return [each for turn in self._turns if turn.media and max(0, turn.item) in items for each in turn.media]

    @property
    def turns(self) -> list[Turn]:
        self._reach(0)
        return self._turns

    def recent(self, replies: int) -> list[Turn]:
        """The last turns: at least so many assistant turns and the turn before them, or else all."""
        size = _FIRST_LOOK
        while self._start and sum([turn.role == "assistant" for turn in self._turns]) <= replies:
            self._reach(max(0, len(self.items) - size))
            size *= 4
        return self._turns

    def opening(self) -> list[Turn]:
        """The turns before the first reply."""
        size, turns = 3, self._turns
        while True:
            if self._start:
                turns = [*self._instructions, *self._read_turns(parse_parts(self.items[:size], 2), 0)]
            for index, turn in enumerate(turns):
                if turn.role == "assistant":
                    return turns[:index]
            if not self._start or size >= len(self.items):
                return turns
            size *= 4
