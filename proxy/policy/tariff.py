"""What one model costs on one upstream, at any service tier and in any region."""

import re
from decimal import Decimal
from fractions import Fraction
from urllib.parse import urlsplit

from proxy.core.chat import Usage
from proxy.core.dialects import Dialect
from proxy.policy.catalog import PERIOD_SECONDS, Listing
from proxy.policy.rates import Price, Rates, flat
from proxy.policy.schema import TokenPrice

_STANDARD_TIERS = frozenset({"", "auto", "default", "standard", "standard_only", "on_demand"})
# For a tier without a listed price: the most that OpenAI or Anthropic asks for it, as a multiple of the standard price.
_TIER_MULTIPLES = dict.fromkeys(("flex", "batch", "scale"), Fraction(1)) | dict.fromkeys(
    ("priority", "fast"), Fraction(5, 2)
)
_DEAREST_MULTIPLE = Fraction(6)
_REGIONAL_MULTIPLE = Fraction(11, 10)
_OLDER_THAN_REGIONAL_PRICES = re.compile(r"gpt-[34]|gpt-5(\.[123])?(-|$)|gpt-image-1|o[134](-|$)|text-embedding-")
# Picodollars a call, for a model that lists no such fee.
_SEARCH_FEE, _FILE_SEARCH_FEE = 25 * 10**9, 25 * 10**8
_CLAUDE_PROPORTIONS = flat(
    Rates.per_million(Decimal(1), Decimal(5), cache_write=Decimal("1.25"), thousand_searches=Decimal(10))
)
_NO_PROPORTIONS = flat(Rates.per_million(Decimal(1), Decimal(1)))


class Tariff:
    """A stated price wins. The listing then still says how much dearer a tier, a long prompt or a cache write is."""

    def __init__(
        self, model: str, stated: TokenPrice | None, listing: Listing | None, dialect: Dialect, base_url: str
    ) -> None:
        self._stated, self._listing, self._self_hosted = stated, listing, dialect.self_hosted
        name = listing.name if listing else model
        self.is_claude = not dialect.self_hosted and (dialect.catalog == "anthropic" or "claude" in name)
        is_regional_host = (urlsplit(base_url).hostname or "").endswith(".api.openai.com")
        self._always_regional = is_regional_host and not _OLDER_THAN_REGIONAL_PRICES.match(name)
        self._prices: dict[tuple[int, str, bool], Price] = {}

    def price(self, now: float, tier: str = "", regional: bool = False) -> Price:
        tier = self._special(tier)
        key = int(now // PERIOD_SECONDS), tier, regional
        if key not in self._prices:
            if len(self._prices) > 16:
                self._prices.clear()
            price = self._at_tier(now, tier)
            if regional or self._always_regional:
                price = price.times(_REGIONAL_MULTIPLE)
            self._prices[key] = price if self._self_hosted else price.with_fees(_SEARCH_FEE, _FILE_SEARCH_FEE)
        return self._prices[key]

    def unlisted(self, usage: Usage, now: float) -> list[str]:
        """What in this usage has no published price."""
        tier, listing, found = self._special(usage.tier), self._listing, []
        if tier and not (listing and listing.has_tier(now, tier)):
            found.append(f"the service tier {tier!r}")
        if (usage.searches or usage.file_searches) and not self._self_hosted:
            rates = listing.price(now).rates(0) if listing else None
            found += ["web search"] * bool(usage.searches and not (rates and rates.search))
            found += ["file search"] * bool(usage.file_searches and not (rates and rates.file_search))
        return found

    def _special(self, tier: str) -> str:
        tier = tier[:32].lower()
        return "" if tier in _STANDARD_TIERS or self._self_hosted else tier

    def _at_tier(self, now: float, tier: str) -> Price:
        listing = self._listing
        listed = listing.price(now) if listing else None
        standard = self._from_stated(self._stated, listed) if self._stated else listed
        assert standard
        if not tier:
            return standard
        if not (listing and listed and listing.has_tier(now, tier)):
            return standard.times(_TIER_MULTIPLES.get(tier, _DEAREST_MULTIPLE))
        if not self._stated:
            return listing.price(now, tier)
        # Never below what was stated, which may be the discounted price already.
        usual, special = listed.rates(0), listing.price(now, tier).rates(0)
        pairs = (special.input, usual.input), (special.output, usual.output), (1, 1)
        return standard.times(max(Fraction(dear, plain) for dear, plain in pairs if plain))

    def _from_stated(self, stated: TokenPrice, listed: Price | None) -> Price:
        like = listed or (_CLAUDE_PROPORTIONS if self.is_claude else _NO_PROPORTIONS)
        extras = {"cached": stated.cached_input, "cache_write": stated.cache_write, "reasoning": stated.reasoning}
        rates = Rates.per_million(stated.input, stated.output, **extras)
        return like.scaled_to(rates, exact=[name for name, usd in extras.items() if usd is not None])
