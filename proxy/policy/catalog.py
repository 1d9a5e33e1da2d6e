"""Published prices, from the data bundled with genai-prices."""

from datetime import UTC, datetime
from decimal import Decimal

from genai_prices.data_snapshot import find_provider_by_id, get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, Provider, TieredPrices

from proxy.policy.rates import Price, Rates

# Published rates change on the hour or half hour, so a price resolved once serves that long.
PERIOD_SECONDS = 1800


class Listing:
    """One model in the catalog."""

    def __init__(self, model: ModelInfo) -> None:
        self.name = model.id
        self.context_window = model.context_window
        self._model = model
        self._tiers = {value for variant in model.price_variants or () for value in variant.when.values()}
        self._prices: dict[tuple[int, str], Price] = {}

    def price(self, now: float, tier: str = "") -> Price:
        key = int(now // PERIOD_SECONDS), tier if tier in self._tiers else ""
        if key not in self._prices:
            if len(self._prices) > 16:
                self._prices.clear()
            context = {"service_tier": tier, "speed": tier} if key[1] else None
            self._prices[key] = _convert(self._model.get_prices(datetime.fromtimestamp(now, UTC), context))
        return self._prices[key]


def find_listing(model: str, provider_id: str | None) -> Listing | None:
    """Looks under the provider if one is named, else under whichever vendor the name suggests."""
    # The library's own look-up caches every miss without bound, and callers choose these names.
    providers = get_snapshot().providers
    name = model.lower().removeprefix("models/")
    provider: Provider | None
    if provider_id:
        provider = find_provider_by_id(providers, provider_id)
    else:
        provider = next((p for p in providers if p.model_match and p.model_match.is_match(name)), None)
    found = provider.find_model(name, all_providers=providers) if provider else None
    if found is None or found.get_prices(datetime.now(UTC)).input_mtok is None:
        # An entry without token rates is either free, and says so in its name, or of no use to a cap.
        return Listing(found) if found and name.endswith(":free") else None
    return Listing(found)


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
    )
