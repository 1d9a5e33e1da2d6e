"""The most that a request's input can be, without a tokenizer."""

from hashlib import sha256
from zlib import crc32

from proxy.apis.view import Reply, View
from proxy.conversation.memory import Anchor, Memory
from proxy.upstream.targets import Target

# What providers add around a prompt. A turn's own JSON punctuation already pays for its role markers.
TEMPLATE_TOKENS = 64
TOOL_TEMPLATE_TOKENS = 600
BUILTIN_TOOL_TOKENS = 1500
UNKNOWN_WINDOW = 1_000_000
_OPEN_END = 64  # bytes of closing brackets, or of a last message that the next step may extend
_RECENT_REFERENCES = 16


class Prompt:
    """A request's input, as it will be sent."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._bytes = memoryview(view.api.prompt(view))
        self._media_extra = view.media.tokens - view.media.inline_bytes
        self._hash, self._hashed = sha256(), 0

    def _digest(self, length: int) -> bytes:
        if length < self._hashed:
            self._hash, self._hashed = sha256(), 0
        self._hash.update(self._bytes[self._hashed : length])
        self._hashed = length
        return self._hash.digest()[:16]

    def bound(self, target: Target, memory: Memory) -> int:
        view, anchor = self._view, memory.anchor
        unseen = view.media.documents > 0 or bool(view.stored_prompt)
        tokens = max(0, len(self._bytes) + self._media_extra) + (TOOL_TEMPLATE_TOKENS if view.tools else 0)
        if view.builtin_tools:  # whose definitions the provider adds
            tokens += BUILTIN_TOOL_TOKENS * sum(schema is None for schema in view.tools.values())
        if view.references:
            unseen |= not self._knows_references(memory)
            tokens += memory.peak_tokens
        elif anchor and anchor.target == target.key and anchor.digest == self._digest(anchor.length):
            unseen = view.media.documents > anchor.documents
            tokens = anchor.tokens + max(0, len(self._bytes) - anchor.length + self._media_extra - anchor.media_extra)
        if view.api.takes_batches:
            return tokens + TEMPLATE_TOKENS
        window = target.window or (UNKNOWN_WINDOW if unseen else tokens + TEMPLATE_TOKENS)
        return window if unseen else min(window, tokens + TEMPLATE_TOKENS)

    def _knows_references(self, memory: Memory) -> bool:
        references = self._view.references
        return len(references) <= memory.reference_count + _RECENT_REFERENCES and all(
            crc32(reference.encode()) in memory.references for reference in references[-_RECENT_REFERENCES:]
        )

    def remember(self, target: Target, reply: Reply, memory: Memory, *, will_recur: bool) -> None:
        """`will_recur`: the next request should start with this one, which it won't if we added a note."""
        view, usage = self._view, reply.usage
        if usage is None or not usage.input:
            return
        if will_recur and not view.references and len(self._bytes) > 2 * _OPEN_END:
            length = len(self._bytes) - _OPEN_END
            memory.anchor = Anchor(
                target.key, length, self._digest(length), usage.input, self._media_extra, view.media.documents
            )
        if reply.references:
            memory.peak_tokens = max(memory.peak_tokens, usage.input + usage.output)
            seen = [crc32(id.encode()) for id in (*view.references[-_RECENT_REFERENCES:], *reply.references)]
            memory.references = [*(old for old in memory.references if old not in seen), *seen][
                -4 * _RECENT_REFERENCES :
            ]
            memory.reference_count = len(view.references)

    @property
    def likely_tokens(self) -> int:
        """A fair guess, where a bound would be four times too high."""
        return max(0, len(self._bytes) - self._view.media.inline_bytes) // 4
