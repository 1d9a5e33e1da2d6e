"""Usage as OpenAI's APIs and their imitators report it."""

import math
from decimal import Decimal
from typing import Any

from proxy.apis.body import as_count, as_dict
from proxy.pricing.money import NANO
from proxy.pricing.rates import Usage
from proxy.upstream.dialects import Dialect


def read_usage(usage: Any, dialect: Dialect, inward: str = "prompt", outward: str = "completion") -> Usage | None:
    """None unless it holds real counts: some servers send zeros when they have not counted."""
    if type(usage) is not dict:
        return None
    prompt, total = as_count(usage.get(f"{inward}_tokens")), as_count(usage.get("total_tokens"))
    # Gemini bills thinking tokens that appear only in the total.
    output = max(as_count(usage.get(f"{outward}_tokens")), total - prompt if prompt else 0)
    if not prompt and not output:
        return None
    result = Usage(prompt, output, cached=as_count(usage.get("prompt_cache_hit_tokens")))
    if details := as_dict(usage.get(f"{inward}_tokens_details")):
        result.cached = min(prompt, as_count(details.get("cached_tokens")) or result.cached)
        result.cache_write = as_count(details.get("cache_write_tokens"))
        result.cache_write_long = as_count(as_dict(details.get("cache_write_tokens_details")).get("ttl_12h_tokens"))
        result.audio_input = as_count(details.get("audio_tokens"))
        result.cached_audio = max(0, result.cached + result.audio_input - prompt)
    if details := as_dict(usage.get(f"{outward}_tokens_details")):
        result.reasoning = min(output, as_count(details.get("reasoning_tokens")))
        result.audio_output = as_count(details.get("audio_tokens"))
    if dialect.reports_cost and (cost := _nanousd(usage.get("cost"))) is not None:
        own_key_cost = _nanousd(as_dict(usage.get("cost_details")).get("upstream_inference_cost"))
        result.reported_nanousd = cost + (own_key_cost or 0 if usage.get("is_byok") else 0)
    return result


def _nanousd(usd: Any) -> int | None:
    if type(usd) not in (int, float) or not 0 <= usd < 10**6:
        return None
    return math.ceil(round(Decimal(str(usd)) * NANO, 3))
