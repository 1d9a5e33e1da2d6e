from datetime import UTC, datetime

import genai_prices
import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.core.chat import Usage
from proxy.core.money import usd_text
from proxy.policy.catalog import find_listing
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


def test_amounts_are_written_exactly():
    assert [usd_text(amount) for amount in (0, 1, 25 * 10**9, 1_500_000_000)] == ["0", "0.000000001", "25", "1.5"]
