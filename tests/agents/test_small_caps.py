"""How much of a small cap real agents can use: `make test-agents`."""

import asyncio
import json
from dataclasses import replace

import pytest

from tests.agents import sandbox
from tests.agents.coding.launchers import ClaudeCode, Codex, together
from tests.agents.coding.stage import Stage
from tests.agents.teams.model import GOODS, PLACES, TASK, Plan, Team
from tests.agents.test_coding_agents import ANSWER, WORDS, useful, waiting
from tests.agents.test_teams import HERE, QUIET
from tests.support.provider import Say

pytestmark = pytest.mark.agents
PRICE, RATES = {"input": 5, "output": 25, "cached_input": 0.5}, (5000, 25_000, 500)
CACHE_WRITE = 6250  # both coding agents' models charge a quarter more for it
NAMES = (ClaudeCode.model, ClaudeCode.other_model, Codex.model, "gpt-4.1")
MODELS = {name: {"price": PRICE} for name in NAMES}
small_caps = pytest.mark.parametrize("cap", [0.5, 2])


class Caching:
    """Each prompt is read from the cache as far as the last one went, and each reply is 200 tokens."""

    last_tokens = 0

    async def answer(self, seen, say):
        self.prices[seen.body["model"]] = RATES
        cached, self.last_tokens = self.last_tokens, self.tokens_in(seen.body)
        return await super().answer(seen, replace(say, cached=cached, tokens=200))


class CachingStage(Caching, Stage):
    pass


class CachingTeam(Caching, Team):
    pass


def capped(cap, folder):
    return {"models": MODELS, "conversation": {"max_usd": cap}, "capture": str(folder / "calls.jsonl")}


async def check_what_is_left(name, proxy, provider, cap, dearest_input, folder):
    await proxy.idle()
    proxy.runtime.observer.capture.flush(wait=True)
    calls = map(json.loads, (folder / "calls.jsonl").read_bytes().splitlines())
    rows = (await proxy.admin("conversations"))["conversations"]
    left = cap * 1e9 - provider.bill
    tokens = next(provider.tokens_in(call["request"]) for call in calls if call["code"])
    worst = tokens * dearest_input + 256 * RATES[1]
    print(
        f"{name} used {provider.bill / cap / 1e9:.1%} of ${cap} in {len(provider.seen)} calls; left {left / worst:.2f}"
    )
    assert ([row["code"] for row in rows], await proxy.spent()) == (["budget_exceeded"], provider.bill)
    assert 0 <= left < 1.25 * worst


@small_caps
@pytest.mark.parametrize("kind", [ClaudeCode, Codex])
async def test_a_coding_agent_uses_up_its_cap(start, another_provider, tmp_path, kind, cap):
    provider, agent = await another_provider(CachingStage), kind(tmp_path / "run")
    proxy = await start(capped(cap, tmp_path), upstream=provider.url)
    provider.cast(agent, main=useful(agent, "main"))
    _, out, err = await agent.run(f"{proxy.url}/v1", "Find out why the build is slow.")
    assert "conversation.max_usd" in out + err
    await check_what_is_left(kind.__name__, proxy, provider, cap, CACHE_WRITE, tmp_path)


@small_caps
async def test_the_agents_sdk_uses_up_its_cap(start, another_provider, tmp_path, cap):
    provider = await another_provider(CachingTeam)
    proxy = await start(capped(cap, tmp_path), upstream=provider.url)
    parts = [kind + goods for kind in ("", "steel_", "wooden_") for goods in GOODS]
    provider.follow(Plan(parts, shelves=PLACES))
    url, python = f"{proxy.url}/v1", HERE.parents[1] / ".venv-openai-agents/bin/python"
    command = [python, HERE / "teams/drive.py", "agents_as_tools", url, len(parts), TASK]
    await sandbox.run(command, [url], tmp_path, QUIET | {"OPENAI_BASE_URL": url})
    await check_what_is_left("Agents SDK", proxy, provider, cap, RATES[0], tmp_path)


async def test_four_sub_agents_run_together_under_two_dollars(start, another_provider, tmp_path):
    provider, agent = await another_provider(CachingStage), ClaudeCode(tmp_path / "run")
    proxy = await start({"models": MODELS, "conversation": {"max_usd": 2}}, upstream=provider.url)
    names, all_four = WORDS[:4], asyncio.Barrier(4)

    async def report(name):
        await asyncio.wait_for(all_four.wait(), 20)
        return Say(f"Report from {name}.")

    def main():
        yield together(*map(agent.spawn, names))
        yield from waiting(agent, provider, *(f"Report from {name}" for name in names))
        yield Say(ANSWER)

    provider.cast(agent, main=main(), **{name: map(report, [name]) for name in names})
    status, out, _ = await agent.run(f"{proxy.url}/v1", "Find out why the build is slow.")
    assert (status, out.strip().endswith(ANSWER), [provider.count(name) for name in names]) == (0, True, [1] * 4)
