"""Reading downloaded price data, in the format that genai-prices publishes."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from genai_prices.data_snapshot import get_snapshot

# The library's public way in downloads without a size limit, and replaces the data of the whole process.
from genai_prices.types import ModelInfo, ModelPrice, Provider, TieredPrices, _providers_from_raw

from proxy.policy.catalog import Catalog

_MOST_USD = 10**6  # a million tokens or a thousand calls
_MOST_LOST_RATES = 0.1  # the share of known models that may lose a rate; more means that the format has changed


class BadPriceData(Exception):
    pass


def read_price_data(content: bytes) -> Catalog:
    """Whatever could fail at a later look-up fails here."""
    try:
        data = json.loads(content, object_hook=_checked, parse_float=Decimal)
        listed = data["providers"] if isinstance(data, dict) else data
        providers = _providers_from_raw([provider | {"extractors": None} for provider in listed])
        amounts = [amount for provider in providers for model in provider.models for amount in _amounts(model)]
        is_sound = all(0 <= amount <= _MOST_USD for amount in amounts)
        rates = _rates_given(providers)
    except Exception:  # the library's errors have no common type, and may quote the download
        raise BadPriceData("it is not price data in a format that this version reads") from None
    if not is_sound:
        raise BadPriceData("it holds a price that can't be right")
    if not any(rates.values()):
        raise BadPriceData("it prices no model")
    before = {name: kinds for name, kinds in _rates_given(get_snapshot().providers).items() if kinds and name in rates}
    if sum(not kinds <= rates[name] for name, kinds in before.items()) > _MOST_LOST_RATES * len(before):
        raise BadPriceData("it lacks the input or output price of too many known models")
    return Catalog(providers)


def _checked(entry: dict[str, Any]) -> dict[str, Any]:
    if "regex" in entry:
        re.compile(entry["regex"])
    return entry


def _amounts(model: ModelInfo) -> Iterator[Decimal]:
    dated = [model.prices] if isinstance(model.prices, ModelPrice) else [each.prices for each in model.prices]
    for prices in (*dated, *(variant.prices for variant in model.price_variants or ())):
        for price in vars(prices).values():
            if isinstance(price, TieredPrices):
                yield from (price.base, *(tier.price for tier in price.tiers))
            elif price is not None:
                yield price


def _rates_given(providers: list[Provider]) -> dict[tuple[str, str], set[str]]:
    now = datetime.now(UTC)
    return {
        (provider.id, model.id): {key for key in ("input_mtok", "output_mtok") if vars(model.get_prices(now)).get(key)}
        for provider in providers
        for model in provider.models
    }
