"""Published prices, from the data bundled with genai-prices."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

from genai_prices.data_snapshot import find_provider_by_id, get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, Provider, TieredPrices

from proxy.policy.rates import Price, Rates

# Published rates change on the hour or half hour, so a price resolved once serves that long.
PERIOD_SECONDS = 1800
_OTHER_NAME = {"fast": "priority", "priority": "fast"}  # one tier, which a model may list under either
_SNAPSHOT = re.compile(r"[-@](\d{8}|\d{4}-\d\d-\d\d|latest)$")
_VERSION = re.compile(r"\d+(?:[.-]\d+)*(?![a-z\d])")  # not a size, such as 70b
_LONGEST_NAME = 128


class Listing:
    """One model in the catalog."""

    def __init__(self, model: ModelInfo) -> None:
        self.name = model.id
        self.context_window = model.context_window
        self._model = model
        self._prices: dict[tuple[int, str], Price] = {}

    def has_tier(self, now: float, tier: str) -> bool:
        return bool(self._listed_as(now, tier))

    def _listed_as(self, now: float, tier: str) -> str:
        at = datetime.fromtimestamp(now, UTC)
        listed = {
            variant.when.get("service_tier") or variant.when.get("speed")
            for variant in self._model.price_variants or ()
            if variant.constraint is None or variant.constraint.active(at)
        }
        return next((name for name in (tier, _OTHER_NAME.get(tier, "")) if name in listed), "")

    def price(self, now: float, tier: str = "") -> Price:
        tier = tier and self._listed_as(now, tier)
        key = int(now // PERIOD_SECONDS), tier
        if key not in self._prices:
            if len(self._prices) > 16:
                self._prices.clear()
            context = {"service_tier": tier, "speed": tier} if key[1] else None
            self._prices[key] = _convert(self._model.get_prices(datetime.fromtimestamp(now, UTC), context))
        return self._prices[key]


def find_listing(model: str, provider_id: str | None) -> Listing | None:
    """Looks under the provider if one is named, else under whichever vendor the name suggests."""
    # The library's own look-up caches every miss without bound, and callers choose these names.
    name = model.lower().removeprefix("models/")
    provider = _provider(name, provider_id)
    found = provider.find_model(name, all_providers=get_snapshot().providers) if provider else None
    if found is None or found.get_prices(datetime.now(UTC)).input_mtok is None:
        # An entry without token rates is either free, and says so in its name, or of no use to a cap.
        return Listing(found) if found and name.endswith(":free") else None
    return Listing(found)


def find_relative(model: str, provider_id: str | None) -> Listing | None:
    """The newest listed model whose name differs from this one only in its version."""
    name = model.lower().removeprefix("models/")
    if len(name) > _LONGEST_NAME:
        return None
    provider, (family, version) = _provider(name, provider_id), _family_and_version(name)
    for id in (provider.id, *(provider.fallback_model_providers or ())) if provider and version else ():
        if newest := _newest_of_families(id).get(family):
            return Listing(newest)
    return None


def _provider(name: str, provider_id: str | None) -> Provider | None:
    providers = get_snapshot().providers
    if provider_id:
        return find_provider_by_id(providers, provider_id)
    return next((p for p in providers if p.model_match and p.model_match.is_match(name)), None)


def _family_and_version(name: str) -> tuple[str, tuple[int, ...]]:
    name = _SNAPSHOT.sub("", name)
    version = tuple(int(number) for found in _VERSION.findall(name) for number in re.split("[.-]", found))
    return "-".join(filter(None, _VERSION.sub("", name).split("-"))), version


@lru_cache
def _newest_of_families(provider_id: str) -> dict[str, ModelInfo]:
    provider, now = _provider("", provider_id), datetime.now(UTC)
    priced = [model for model in provider.models if model.get_prices(now).input_mtok is not None] if provider else []
    named = sorted(((*_family_and_version(model.id.lower()), model) for model in priced), key=lambda each: each[1])
    return {family: model for family, version, model in named if version}


def _convert(prices: ModelPrice) -> Price:
    tiered = [price for price in vars(prices).values() if isinstance(price, TieredPrices)]
    thresholds = sorted({-1} | {tier.start for price in tiered for tier in price.tiers})
    return Price(tuple((above, _rates_above(prices, above)) for above in thresholds))


def _rates_above(prices: ModelPrice, above: int) -> Rates:
    def rate(name: str) -> Decimal | None:
        price: Decimal | TieredPrices | None = getattr(prices, name)
        if isinstance(price, TieredPrices):
            return next((tier.price for tier in reversed(price.tiers) if tier.start <= above), price.base)
        return price

    return Rates.per_million(
        rate("input_mtok") or Decimal(0),
        rate("output_mtok") or Decimal(0),
        cached=rate("cache_read_mtok"),
        cache_write=rate("cache_write_mtok"),
        cache_write_long=rate("cache_write_1h_mtok"),
        reasoning=rate("output_reasoning_mtok"),
        audio_input=rate("input_audio_mtok"),
        cached_audio=rate("cache_audio_read_mtok"),
        audio_output=rate("output_audio_mtok"),
        thousand_searches=rate("web_searches_kcount"),
        thousand_requests=rate("requests_kcount"),
        thousand_file_searches=rate("storage_searches_kcount"),
        image_input=rate("input_image_mtok"),
        cached_image=rate("cache_image_read_mtok"),
        image_output=rate("output_image_mtok"),
    )
