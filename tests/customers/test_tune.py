import json
import random

import pytest

from proxy.policy.load import load_policy, parse_policy
from proxy.policy.rewrite import with_limits
from tests.support.fleet import STUCK, Fleet, progress, word
from tests.support.provider import Say
from tests.support.proxies import TOKEN, loopfuse

BASE = "{conversation: {max_steps: 200}, loops: {enabled: false}, agents: {rare: {}}}"


async def work(proxy, provider, clock, runs, **request):
    """Gives the runs that were touched, and the bill."""
    chance, fleet, touched, before = random.Random(3), Fleet([proxy], provider), 0, provider.bill
    for _ in range(runs):
        agent = fleet.agent(f"Look into {word()}.", **request)
        answers = [await agent.step(progress()) for _ in range(chance.randrange(1, 6))]
        clock.time += chance.randrange(200)
        answers.append(await agent.step(Say("Done.", tokens=chance.randrange(20, 200))))
        touched += any(answer.status != 200 or "truncated" in answer.actions for answer in answers)
    return touched, provider.bill - before


@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_the_proposed_policy_does_what_tune_says(start, provider, clock, tmp_path):
    shadow = await start(BASE, shadow=True)
    await work(shadow, provider, clock, 30, max_tokens=4096)
    await work(shadow, provider, clock, 2, path="/agents/rare/v1/chat/completions")
    before = provider.bill
    await Fleet([shadow], provider).agent("Watch job 42.").run(STUCK, most=60)
    runaway = provider.bill - before
    command = ("tune", "--url", shadow.url, "--policy", "policy.yaml")
    status, out, _ = await loopfuse(tmp_path, *command, "--output", "tuned.yaml", LOOPFUSE_ADMIN_TOKEN=TOKEN)
    assert (status, "Too few runs for a proposal: 2 " in out) == (0, True)
    text = (tmp_path / "tuned.yaml").read_text()
    assert "would have stopped 0 of 30 finished runs and 1 others" in text
    tuned = load_policy(tmp_path / "tuned.yaml")
    assert (tuned.conversation.max_steps, tuned.conversation.max_usd < 0.1, tuned.loops.enabled) == (12, True, False)
    assert (tuned.agents["rare"].conversation.max_steps, tuned.agents["rare"].conversation.max_usd) == (200, 25)
    said = json.loads((await loopfuse(tmp_path, *command, "--json", LOOPFUSE_ADMIN_TOKEN=TOKEN))[1])["agents"][0]

    enforcing = await start(text)
    assert (await work(enforcing, provider, clock, 30, max_tokens=4096))[0] == 0
    before = provider.bill
    await Fleet([enforcing], provider).agent("Watch job 43.").run(STUCK, most=60)
    assert said["together"]["saved_usd"] == pytest.approx((runaway - (provider.bill - before)) / 1e9, rel=0.03)
    assert "exists already" in (await loopfuse(tmp_path, *command, "-o", "tuned.yaml", LOOPFUSE_ADMIN_TOKEN=TOKEN))[2]


async def test_a_proposal_leaves_room_for_a_stated_limit_where_a_fallback_would_step_in(
    start, provider, clock, tmp_path
):
    shadow = await start("{models: {big: {fallbacks: [small]}}, conversation: {max_usd: 0.05}}", shadow=True)
    await work(shadow, provider, clock, 20, max_tokens=8000)
    _, out, _ = await loopfuse(
        tmp_path, "tune", "--url", shadow.url, "--policy", "policy.yaml", "--json", LOOPFUSE_ADMIN_TOKEN=TOKEN
    )
    assert "up from 0.05" in json.loads(out)["policy"]
    await work(await start(json.loads(out)["policy"]), provider, clock, 20, max_tokens=8000)
    assert {seen.body["model"] for seen in provider.seen} == {"big"}


async def test_a_chat_is_measured_as_its_limits_count_it(start, provider, clock):
    proxy = await start()
    for _ in range(20):
        chat = Fleet([proxy], provider).agent(f"Tell me about {word()}.", id=word())
        await chat.step(Say("Gladly."))
        for _ in range(3):
            clock.time += 3600
            await chat.hear(f"And what of {word()}?", f"That is {word()}.")
    (finding,) = (await proxy.admin("tune"))["agents"]
    assert (finding["spread"]["steps"]["max"], finding["spread"]["seconds"]["max"]) == (1, 0)


async def test_a_run_that_looped_is_in_neither_the_spread_nor_the_proposal(start, provider, clock, tmp_path):
    shadow = await start(shadow=True)
    await work(shadow, provider, clock, 20)
    agent = Fleet([shadow], provider).agent("Watch job 42.")
    await agent.run(STUCK, most=30)
    await agent.step(Say("Done."))
    (finding,) = (await shadow.admin("tune"))["agents"]
    assert (finding["finished"], finding["spread"]["steps"]["max"]) == (21, 6)
    _, out, _ = await loopfuse(tmp_path, "tune", "--url", shadow.url, LOOPFUSE_ADMIN_TOKEN=TOKEN)
    assert "leave out 1 that finished after a loop" in out


async def test_too_few_runs_write_nothing(start, tmp_path):
    proxy = await start()
    await proxy.chat()
    _, out, _ = await loopfuse(tmp_path, "tune", "--url", proxy.url, "-o", "tuned.yaml", LOOPFUSE_ADMIN_TOKEN=TOKEN)
    assert ("Too few finished runs" in out, (tmp_path / "tuned.yaml").exists()) == (True, False)


@pytest.mark.parametrize(
    "policy",
    [
        "",
        "# nothing yet\n",
        "agents:\n  a:\n  b:\n",
        "\ufeffagents: {b: &b {conversation: {max_usd: 3, max_steps: 7}}, a: *b}\r\n",
        "agents:\n  b: &b\n    conversation: {max_usd: 3, window: day}\n  a:\n    <<: *b\n    mode: shadow\n",
    ],
)
def test_new_limits_change_nothing_else(policy):
    wanted = parse_policy(policy.encode() + b"\nversion: 1" * ("agents" not in policy)).model_dump()
    written = with_limits(policy.encode(), {"a": {"max_usd": ("0.5", "why")}})
    found = parse_policy(written.encode()).model_dump()
    assert ("max_usd: 0.5  # why" in written, found["agents"]["a"]["conversation"].pop("max_usd")) == (True, 0.5)
    wanted["agents"].setdefault("a", found["agents"]["a"])["conversation"].pop("max_usd", None)
    assert found == wanted
