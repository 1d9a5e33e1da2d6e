"""Usage as OpenAI's APIs and their imitators report it."""

import math
from decimal import Decimal
from typing import Any

from proxy.core.chat import Usage
from proxy.core.dialects import Dialect
from proxy.core.json import Json, as_count, as_dict, as_text
from proxy.core.money import NANO


def read_usage(reply: Json, dialect: Dialect, inward: str = "prompt", outward: str = "completion") -> Usage | None:
    """None unless it holds real counts: some servers send zeros when they have not counted."""
    usage = as_dict(reply.get("usage"))
    prompt, total = as_count(usage.get(f"{inward}_tokens")), as_count(usage.get("total_tokens"))
    # Gemini bills thinking tokens that appear only in the total.
    output = max(as_count(usage.get(f"{outward}_tokens")), total - prompt if prompt else 0)
    if not prompt and not output:
        return None
    read, written = as_dict(usage.get(f"{inward}_tokens_details")), as_dict(usage.get(f"{outward}_tokens_details"))
    cached = min(prompt, as_count(read.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")))
    audio = as_count(read.get("audio_tokens"))
    return Usage(
        prompt, output, cached, as_count(read.get("cache_write_tokens")),
        as_count(as_dict(read.get("cache_write_tokens_details")).get("ttl_12h_tokens")),
        min(output, as_count(written.get("reasoning_tokens"))),
        audio, max(0, cached + audio - prompt), as_count(written.get("audio_tokens")),
        tier=as_text(reply.get("service_tier")),
        reported_nanousd=reported_cost(usage) if dialect.reports_cost else None,
    )  # fmt: skip


def reported_cost(usage: Json) -> int | None:
    cost, own_key_cost = _nanousd(usage.get("cost")), as_dict(usage.get("cost_details")).get("upstream_inference_cost")
    return cost + (_nanousd(own_key_cost) or 0) if cost is not None and usage.get("is_byok") else cost


def _nanousd(usd: Any) -> int | None:
    if type(usd) not in (int, float) or not 0 <= usd < 10**6:
        return None
    return math.ceil(round(Decimal(str(usd)) * NANO, 3))
