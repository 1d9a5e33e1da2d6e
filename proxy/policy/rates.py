"""Usage to money."""

import math
from collections.abc import Collection
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct
from msgspec.structs import asdict, replace

from proxy.core.chat import Usage

_FEES = ("search", "file_search", "request")
# Kinds of token that may cost more than plain input or output.
_DEARER_THAN = {
    "cache_write": "input", "cache_write_long": "input", "audio_input": "input", "image_input": "input",
    "reasoning": "output", "audio_output": "output", "image_output": "output",
}  # fmt: skip


class Rates(Struct, frozen=True):
    """Picodollars a token, a search or a request, so that the cheapest published rates are whole numbers."""

    input: int
    output: int
    cached: int
    cache_write: int
    cache_write_long: int
    reasoning: int
    audio_input: int
    cached_audio: int
    audio_output: int
    search: int = 0
    request: int = 0
    file_search: int = 0
    image_input: int = 0
    cached_image: int = 0
    image_output: int = 0

    @classmethod
    def per_million(
        cls,
        input: Decimal,
        output: Decimal,
        *,
        cached: Decimal | None = None,
        cache_write: Decimal | None = None,
        cache_write_long: Decimal | None = None,
        reasoning: Decimal | None = None,
        audio_input: Decimal | None = None,
        cached_audio: Decimal | None = None,
        audio_output: Decimal | None = None,
        thousand_searches: Decimal | None = None,
        thousand_requests: Decimal | None = None,
        thousand_file_searches: Decimal | None = None,
        image_input: Decimal | None = None,
        cached_image: Decimal | None = None,
        image_output: Decimal | None = None,
    ) -> "Rates":
        """From USD a million tokens. A kind of token without a rate of its own costs what its parent kind does."""

        def pico(*choices: Decimal | None) -> int:
            return math.ceil(next((usd for usd in choices if usd is not None), 0) * 10**6)

        # Both vendors that charge for cache writes charge twice the input rate for the long-lived kind.
        long_write = input * 2 if cache_write is not None and cache_write > input else cache_write
        return cls(
            input=pico(input),
            output=pico(output),
            cached=pico(cached, input),
            cache_write=pico(cache_write, input),
            cache_write_long=pico(cache_write_long, long_write, input),
            reasoning=pico(reasoning, output),
            audio_input=pico(audio_input, input),
            cached_audio=pico(cached_audio, cached, audio_input, input),
            audio_output=pico(audio_output, output),
            search=pico(thousand_searches) * 1000,
            request=pico(thousand_requests) * 1000,
            file_search=pico(thousand_file_searches) * 1000,
            image_input=pico(image_input, input),
            cached_image=pico(cached_image, cached, image_input, input),
            image_output=pico(image_output, output),
        )

    def times(self, multiple: Fraction) -> "Rates":
        """Tiers and regions change what tokens cost, and leave fees alone."""
        tokens = {name: math.ceil(rate * multiple) for name, rate in asdict(self).items() if name not in _FEES}
        return replace(self, **tokens)

    def cost_nanousd(self, usage: Usage) -> int:
        fresh_audio = max(0, usage.audio_input - usage.cached_audio)
        fresh_image = max(0, usage.image_input - usage.cached_image)
        pico = (
            max(0, usage.input - usage.cached - usage.cache_write - fresh_audio - fresh_image) * self.input
            + max(0, usage.cached - usage.cached_audio - usage.cached_image) * self.cached
            + usage.cached_audio * self.cached_audio
            + fresh_audio * self.audio_input
            + max(0, usage.cache_write - usage.cache_write_long) * self.cache_write
            + usage.cache_write_long * self.cache_write_long
            + max(0, usage.output - usage.reasoning - usage.audio_output - usage.image_output) * self.output
            + usage.reasoning * self.reasoning
            + usage.audio_output * self.audio_output
            + fresh_image * self.image_input
            + usage.cached_image * self.cached_image
            + usage.image_output * self.image_output
            + usage.searches * self.search
            + usage.file_searches * self.file_search
            + self.request
        )
        return -(-pico // 1000)


class Price(Struct, frozen=True):
    """Rates by prompt size. Tiers are cliffs: above a threshold, every token pays the higher rate."""

    tiers: tuple[tuple[int, Rates], ...]  # (input tokens above which it applies, rates), lowest first

    def rates(self, input_tokens: int) -> Rates:
        return next(rates for above, rates in reversed(self.tiers) if input_tokens > above)

    def times(self, multiple: Fraction) -> "Price":
        return Price(tuple((above, rates.times(multiple)) for above, rates in self.tiers))

    def scaled_to(self, stated: Rates, exact: Collection[str]) -> "Price":
        """The stated rates, with this price's fees and surcharges. The kinds in `exact` get no surcharge."""
        base = asdict(self.rates(0))
        plain = asdict(stated) | {fee: base[fee] for fee in _FEES}
        for kind, parent in _DEARER_THAN.items():
            if kind.removesuffix("_long") not in exact:
                plain[kind] = _raised(plain[parent], base[kind], base[parent])
        tiers = [(above, asdict(rates)) for above, rates in self.tiers]
        return Price(
            tuple(
                (above, Rates(**{kind: _raised(rate, own[kind], base[kind]) for kind, rate in plain.items()}))
                for above, own in tiers
            )
        )

    def with_fees(self, search: int, file_search: int) -> "Price":
        """Only where it has none of its own."""
        return Price(
            tuple(
                (above, replace(rates, search=rates.search or search, file_search=rates.file_search or file_search))
                for above, rates in self.tiers
            )
        )

    def dearest(self, input_tokens: int, *, audio: bool, long_cache: bool) -> tuple[int, int]:
        """(nanodollars for at most this input, nanodollars an output token), whatever kinds the tokens are."""
        per_input = per_output = fee = 0
        for above, rates in self.tiers:
            if input_tokens > above:
                per_input = max(per_input, rates.input, rates.cached, rates.cache_write)
                per_output = max(per_output, rates.output, rates.reasoning)
                fee = max(fee, rates.request)
                if long_cache:
                    per_input = max(per_input, rates.cache_write_long)
                if audio:
                    per_input, per_output = max(per_input, rates.audio_input), max(per_output, rates.audio_output)
        return -(-(input_tokens * per_input + fee) // 1000), -(-per_output // 1000)


def _raised(rate: int, dear: int, usual: int) -> int:
    """As `dear` is above `usual`."""
    return -(-rate * dear // usual) if dear > usual > 0 else rate


def flat(rates: Rates) -> Price:
    return Price(((-1, rates),))
