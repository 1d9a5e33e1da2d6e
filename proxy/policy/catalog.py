"""Published prices, from the data of genai-prices."""

from datetime import UTC, datetime
from decimal import Decimal

from genai_prices.data_snapshot import find_provider_by_id, get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, Provider, TieredPrices

from proxy.policy.families import family_and_version
from proxy.policy.rates import Price, Rates

# Published rates change on the hour or half hour, so a price resolved once serves that long.
PERIOD_SECONDS = 1800
_OTHER_NAME = {"fast": "priority", "priority": "fast"}  # one tier, which a model may list under either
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


class Catalog:
    """Downloaded data, if there is any, and the bundled data for the models that it lacks."""

    def __init__(self, downloaded: list[Provider] | None = None) -> None:
        self._downloaded = downloaded or []
        self._families: dict[str, dict[str, ModelInfo]] = {}

    def listing(self, model: str, provider_id: str | None) -> Listing | None:
        """Looks under the provider if one is named, else under whichever vendor the name suggests."""
        # The library's own look-up caches every miss without bound, and callers choose these names.
        name = _plain(model)
        for providers in self._sources():
            provider = _provider(providers, name, provider_id)
            found = provider.find_model(name, all_providers=providers) if provider else None
            # An entry without token rates is either free, and says so in its name, or of no use to a cap.
            if found and (_has_rates(found) or name.endswith(":free")):
                return Listing(found)
        return None

    def relative(self, model: str, provider_id: str | None) -> Listing | None:
        """The newest listed model whose name differs from this one only in its version."""
        name = _plain(model)
        named = family_and_version(name) if len(name) <= _LONGEST_NAME else None
        provider = next(filter(None, (_provider(each, name, provider_id) for each in self._sources())), None)
        if named and provider:
            for id in (provider.id, *(provider.fallback_model_providers or ())):
                if newest := self._newest_of_families(id).get(named[0]):
                    return Listing(newest)
        return None

    def _sources(self) -> tuple[list[Provider], ...]:
        return self._downloaded, get_snapshot().providers

    def _newest_of_families(self, provider_id: str) -> dict[str, ModelInfo]:
        if provider_id not in self._families:
            providers = [each for source in reversed(self._sources()) for each in source if each.id == provider_id]
            models = [model for each in providers for model in each.models if len(model.id) <= _LONGEST_NAME]
            named = [(*name, model) for model in models if (name := family_and_version(model.id.lower()))]
            named.sort(key=lambda each: each[1])
            self._families[provider_id] = {family: model for family, _, model in named if _has_rates(model)}
        return self._families[provider_id]


BUNDLED = Catalog()
find_listing = BUNDLED.listing


def _plain(model: str) -> str:
    return model.lower().removeprefix("models/")


def _has_rates(model: ModelInfo) -> bool:
    return model.get_prices(datetime.now(UTC)).input_mtok is not None


def _provider(providers: list[Provider], name: str, provider_id: str | None) -> Provider | None:
    if provider_id:
        return find_provider_by_id(providers, provider_id)
    return next((p for p in providers if p.model_match and p.model_match.is_match(name)), None)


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
