import json

import pytest

from tests.support.histories import messages
from tests.support.proxies import NOON, loopfuse, policy_text, user


def captured(step, usage, **changes):
    history = [user("Write."), *[{"role": "assistant", "content": "Done."}, user("More.")] * step]
    reply = {"text": f"Chapter {step}.", "usage": usage}
    line = {"capture": 1, "conversation": "c", "api": "chat", "arrived_at": NOON + step, "ended_at": NOON + step}
    return line | {"request": {"model": "big", "messages": history}, "reply": reply} | changes


@pytest.fixture
def replay(tmp_path):
    async def run(lines, policy="", *flags):
        (tmp_path / "calls").write_text("\n".join(map(json.dumps, lines)))
        (tmp_path / "policy.yaml").write_text(policy_text(policy))
        return await loopfuse(tmp_path, "replay", "calls", "--policy", "policy.yaml", *flags)

    return run


def guarded_usd(out):
    return float(out.partition("as recorded, $")[2].split()[0])


@pytest.mark.parametrize(("calls", "stopped"), [(1, "0 stopped"), (3, "1 stopped (1 budget_exceeded)")])
async def test_a_cap_holds_in_a_replay_as_it_would_live(replay, calls, stopped):
    lines = [captured(step, {"input": 20, "output": 12_500}) for step in range(calls)]
    _, out, _ = await replay(lines, "conversation: {max_usd: 0.05}")
    assert 0.045 < guarded_usd(out) <= 0.05
    assert stopped in out
    assert "cut short: 1." in out


async def test_a_cap_holds_for_a_whole_run_with_a_long_reply(replay):
    run = [*messages([("f", {}, "fine")]), {"role": "assistant", "content": "word " * 10_000}]
    _, out, _ = await replay([{"model": "big", "messages": run}], "conversation: {max_usd: 0.05}")
    assert 0.04 < guarded_usd(out) <= 0.05


@pytest.mark.parametrize(("reported", "shown"), [(0, "$0.00"), (30_000_000, "$0.03"), (None, "$0.0480")])
async def test_a_reported_cost_counts_even_if_it_is_nothing(replay, reported, shown):
    _, out, _ = await replay([captured(0, {"input": 1000, "output": 1000, "reported_nanousd": reported})])
    assert f"Cost {shown} as recorded, {shown} under this policy" in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (captured(0, None, arrived_at=NOON * 1000), "not milliseconds"),
        (captured(0, None, ended_at=-1e300), "seconds since 1970"),
        (captured(0, {"input": -5, "output": 1}), "$.reply.usage.input"),
        (captured(0, {"input": 5, "output": 10**30}), "$.reply.usage.output"),
        (captured(0, {"input": 5, "reported_nanousd": -1}), "$.reply.usage.reported_nanousd"),
        (captured(0, None, request={"model": "big", "messages": [5, *[user("Hi")] * 30]}), "messages[0]"),
    ],
)
async def test_a_bad_captured_call_is_skipped_with_its_cause(replay, line, cause):
    status, out, err = await replay([line, captured(0, {"input": 5, "output": 5})], "", "--json")
    assert (status, json.loads(out)["code"]) == (0, None)
    assert err.startswith("calls: skipped line 1: ")
    assert cause in err
