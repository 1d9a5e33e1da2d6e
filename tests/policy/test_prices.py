from datetime import UTC, datetime
from pathlib import Path

import genai_prices
import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.core.chat import Usage
from proxy.core.money import usd_text
from proxy.policy.catalog import BUNDLED, find_listing
from proxy.policy.load import PRESETS, load_policy, parse_policy, preset_names
from proxy.policy.models import Models
from tests.support.proxies import NOON

MODELS = ["gpt-6.3-astra", "gpt-6-luna", "claude-sonnet-5-5", "deepseek-flash", "gemini-3.8-flash"]
COUNT = st.integers(0, 200_000)


@pytest.mark.parametrize("model", MODELS)
@given(COUNT, COUNT, COUNT, COUNT, st.integers(0, 23), st.sampled_from(["", "priority", "flex"]))
def test_costs_equal_the_librarys_and_never_pass_the_worst_case(model, fresh, cached, written, output, hour, tier):
    now, total = NOON + hour * 3600, fresh + cached + written
    price = find_listing(model, None).price(now, tier)
    ours = price.rates(total).cost_nanousd(Usage(total, output, cached, written, reasoning=output // 2))
    theirs = genai_prices.calc_price(
        genai_prices.Usage(
            input_tokens=total, output_tokens=output, cache_read_tokens=cached, cache_write_tokens=written
        ),
        model,
        genai_request_timestamp=datetime.fromtimestamp(now, UTC),
        price_context={"service_tier": tier} if tier else None,
    )
    assert 0 <= ours - theirs.total_price * 10**9 < 1
    fixed, each = price.dearest(total + 50, audio=False, long_cache=False)
    assert ours <= fixed + each * output


@pytest.mark.parametrize(
    ("model", "provider", "relative"),
    [
        ("claude-sonnet-5-6", None, "claude-sonnet-5-5"),
        ("claude-opus-5-6-20261201", "anthropic", "claude-opus-5-5"),
        ("anthropic/claude-sonnet-5.6", "openrouter", "anthropic/claude-sonnet-5.5"),
        ("gpt-6.9-luna", "azure", "gpt-6-luna"),
        ("gpt-image-9", "openai", "gpt-image-2"),  # not gpt-5.4-image-2
        ("codestral-2701", "mistral", "codestral-2508"),
        ("claude-sonnet-5-6-turbo", None, None),
        ("claude-sonnet", "anthropic", None),
        ("openai/gpt-oss-999b", "groq", None),  # a size is no version
        ("gpt-" + "9" * 250, None, None),
    ],
)
def test_a_relative_differs_only_in_its_version(model, provider, relative):
    found = BUNDLED.relative(model, provider)
    assert (found and found.name) == relative


@pytest.mark.parametrize("preset", preset_names())
def test_presets_leave_new_versions_their_familys_price(preset):
    assert "unknown_models" not in load_policy(PRESETS / f"{preset}.yaml").model_fields_set


@pytest.mark.parametrize(
    ("host", "model", "nanousd"),
    [("eu.api", "gpt-6.3-astra", 44_000), ("api", "gpt-6.3-astra", 40_000), ("eu.api", "gpt-4.1", 8000)],
)
def test_a_regional_host_adds_a_tenth_for_newer_models(host, model, nanousd):
    policy = parse_policy(f"upstreams: {{only: {{base_url: 'https://{host}.openai.com/v1'}}}}".encode())
    (deployment,) = Models(policy, {}, Path()).chain(model, "chat")
    assert deployment.price(NOON).rates(0).cost_nanousd(Usage(output=1)) == nanousd


def test_amounts_are_written_exactly():
    assert [usd_text(amount) for amount in (0, 1, 25 * 10**9, 1_500_000_000)] == ["0", "0.000000001", "25", "1.5"]
