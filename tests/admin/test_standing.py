"""A conversation's status and cap are what its next call meets."""

import asyncio

import pytest

from tests.support.customers import POLICY, as_customer
from tests.support.fleet import STUCK, Fleet, word
from tests.support.provider import Say, call, error
from tests.support.proxies import TOKEN, loopfuse, until

pytestmark = pytest.mark.parametrize("store", ["sqlite", "redis"])
COSTLY = Say("", call("look").calls, tokens=700)


async def agree(proxy, agent, status):
    """The list, its filter and the next call all say the same."""
    (row,) = (await proxy.admin("conversations?q=one"))["conversations"]
    for other in ("running", "stopped", "paused"):
        assert (await proxy.admin(f"conversations?q=one&status={other}"))["count"] == (other == status)
    assert (row["status"], row["code"]) == (status, (await agent.step()).code)
    return row


async def test_a_cap_of_its_own_or_the_callers(start, provider):
    proxy = await start("loops: {enabled: false}")
    agent = Fleet([proxy], provider).agent("Read.", id="one", headers={"x-loopfuse-max-usd": "0.03"})
    id = (await agent.run(COSTLY))[0].conversation
    assert (await agree(proxy, agent, "stopped"))["max_usd"] == 0.03
    for body, status in (({}, "stopped"), ({"add_usd": 0.001}, "stopped"), ({"add_usd": 1}, "running")):
        await proxy.admin(f"conversations/{id}/resume", body)
        row = await agree(proxy, agent, status)
    assert row["max_usd"] == 1.031


@pytest.mark.parametrize("limit", ["max_usd: 0.03", "max_steps: 2"])
async def test_a_stop_says_when_the_limit_is_the_agents_own(start, provider, limit):
    own = f"conversation: {{{limit}}}"
    proxy = await start(f"{{loops: {{enabled: false}}, {own}, agents: {{own: {{{own}}}, heir: {{}}}}}}")
    for name in ("own", "heir"):
        agent = Fleet([proxy], provider).agent(f"Read {name}.", path=f"/agents/{name}/v1/chat/completions")
        said = (await agent.run(COSTLY))[-1].raw.decode()
        assert (f"has its own conversation.{limit.partition(':')[0]}, under agents" in said) == (name == "own")


async def test_a_shared_budget_that_others_spend_an_operator_raises_or_a_month_renews(start, provider, clock, tmp_path):
    proxy = await start(POLICY | {"conversation": {"idle_expiry": "60d"}})
    agent = Fleet([proxy], provider).agent("Read.", id="one", **as_customer("acme"))
    id = (await agent.step()).conversation
    provider.brain = Say(tokens=10**6)
    while (await proxy.chat(word(), **as_customer("acme"))).status == 200:
        pass
    assert (await agree(proxy, agent, "stopped"))["limit"] == "budgets.free-plan.max_usd"
    said = (
        await loopfuse(tmp_path, "resume", "one", "--add-usd", "9", "--url", proxy.url, LOOPFUSE_ADMIN_TOKEN=TOKEN)
    )[1]
    assert (f"{id} is still stopped by budgets.free-plan" in said, "Nothing was added" in said) == (True, True)
    assert (await agree(proxy, agent, "stopped"))["max_usd"] == 25
    for most, status in ((5, "running"), (0.2, "stopped")):
        await proxy.send("PUT", "/admin/budgets/free-plan/acme", TOKEN, json={"max_usd": most})
        await agree(proxy, agent, status)
    clock.time = 7 * 86400
    await agree(proxy, agent, "running")


async def finished_chat(proxy, provider):
    chat = Fleet([proxy], provider).agent("Say hello.", id="one", max_tokens=1000)
    await chat.step(Say("Hello.", tokens=1000))
    assert (await shown(proxy))["status"] == "finished"
    return chat


async def shown(proxy):
    await proxy.runtime.flush_history()
    (row,) = (await proxy.admin("conversations?q=one"))["conversations"]
    return row


async def test_a_finished_chat_runs_from_its_next_message_until_that_is_answered(start, provider):
    proxy = await start()
    chat = await finished_chat(proxy, provider)
    may_answer = asyncio.Event()

    async def slowly(seen):
        await may_answer.wait()
        return Say("Goodbye.")

    reply = asyncio.create_task(chat.hear("Now say goodbye.", slowly))
    await until(lambda: len(provider.seen) == 2)
    assert (await shown(proxy))["status"] == "running"
    may_answer.set()
    assert ((await reply).status, (await shown(proxy))["status"]) == (200, "finished")


async def test_a_chat_whose_next_message_failed_has_not_finished(start, provider):
    proxy = await start()
    chat = await finished_chat(proxy, provider)
    await chat.hear("Now say goodbye.", error(400))
    await proxy.idle()
    row = await shown(proxy)
    assert (row["status"], row["has_finished"], row["last_error"]["status"]) == ("running", False, 400)


async def test_a_chat_whose_next_message_waited_through_a_restart_has_not_finished(start, provider):
    policy = "{on_stop: ask, conversation: {max_usd: 0.045}}"
    proxy = await start(policy)
    chat = await finished_chat(proxy, provider)
    reply = asyncio.create_task(chat.hear("Now say goodbye."))
    await until(lambda: len(proxy.runtime.services.waiting_room) == 1)
    await proxy.runtime.drain(3600)
    assert (await reply).code == "shutting_down"
    row = await shown(await start(policy))
    assert (row["has_finished"], row["last_error"] or row["code"]) == (False, "budget_exceeded")


@pytest.mark.parametrize("waits", ["main", "research"])
@pytest.mark.parametrize("last_reply", [Say("Done.", tokens=500), Say("", call("look").calls, tokens=500)])
async def test_the_tree_shows_which_thread_waits(start, provider, waits, last_reply):
    proxy = await start("{on_stop: ask, conversation: {max_usd: 0.045}}")
    fleet = Fleet([proxy], provider)
    headers = {"main": {}, "research": {"x-loopfuse-thread": "research", "x-loopfuse-parent-thread": "main"}}
    agents = {name: fleet.agent(word(), id="one", max_tokens=500, headers=each) for name, each in headers.items()}
    for agent in agents.values():
        id = (await agent.step(last_reply)).conversation
    reply = asyncio.create_task(agents[waits].hear("Go on."))
    await until(lambda: len(proxy.runtime.services.waiting_room) == 1)
    assert (await shown(proxy))["status"] == "waiting"
    assert [thread["id"] for thread in await fleet.tree(id) if thread["status"] == "waiting"] == [waits]
    await proxy.admin(f"conversations/{id}/resume", {"add_usd": 1})
    assert (await reply).status == 200
    await proxy.idle()
    assert {thread["id"]: thread["status"] for thread in await fleet.tree(id)}[waits] == "running"


async def test_a_next_message_that_is_stopped_at_once_leaves_its_stop(start, provider):
    proxy = await start()
    chat = await finished_chat(proxy, provider)
    chat.request["headers"] = {"x-loopfuse-max-usd": "0.04"}
    code = (await chat.hear("Now say goodbye.")).code
    await proxy.idle()
    assert (code, (await shown(proxy))["code"]) == ("budget_exceeded", "budget_exceeded")


async def test_a_paused_agent(start, provider, tmp_path):
    proxy = await start()
    agent = Fleet([proxy], provider).agent("Read.", id="one")
    id = (await agent.step()).conversation
    await proxy.admin("agents/default/pause", {})
    await agree(proxy, agent, "paused")
    await proxy.admin(f"conversations/{id}/resume", {})
    assert " paused " in (await loopfuse(tmp_path, "ps", "--url", proxy.url, LOOPFUSE_ADMIN_TOKEN=TOKEN))[1]
    await agree(proxy, agent, "paused")
    await proxy.admin("agents/default/resume", {})
    await agree(proxy, agent, "running")


@pytest.mark.parametrize(
    ("before", "after", "say"),
    [("conversation: {max_steps: 3}", "", None), ("", "loops: {enabled: false}", STUCK), ("", "mode: shadow", STUCK),
     ("conversation: {max_usd: 0.001}", "", None)],
)  # fmt: skip
async def test_a_limit_that_the_policy_no_longer_has(start, provider, before, after, say):
    proxy = await start(before)
    agent = Fleet([proxy], provider).agent("Read.", id="one")
    await agent.run(say)
    await agree(proxy, agent, "stopped")
    agent.fleet = Fleet([proxy := await start(after)], provider)
    await agree(proxy, agent, "running")


async def test_finding_one_among_many_and_the_fastest_spender_first(start, provider, clock):
    proxy, provider.brain = await start(POLICY), Say(tokens=5000)
    provider.brain = Say("", call("look").calls, tokens=5000)
    ids = [
        (await proxy.chat(id=f"Job-{number}", **as_customer(f"c{number % 3}", "pro"))).conversation
        for number in range(30)
    ]
    clock.time, provider.brain = 86400, call("look")
    spending = (await proxy.chat(id="small")).conversation

    async def found(query):
        answer = await proxy.admin(f"conversations?{query}")
        return answer["count"], [row["id"] for row in answer["conversations"]]

    assert await found("sort=burn&limit=1") == (31, [spending])
    assert await found(f"q=%23{ids[7][:8].upper()}") == await found("q=job-7") == (1, [ids[7]])
    counts = {
        "q=job-2": 11,
        "q=%25": 0,
        "tag=customer=c1": 10,
        "to=2026-12-25": 30,
        "from=2026-12-26": 1,
        "status=would_stop": 0,
    }
    assert {query: (await found(query))[0] for query in counts} == counts


@pytest.mark.parametrize("query", ["sort=recent", "sort=spend", "sort=burn", "status=running"])
async def test_pages_give_each_conversation_once_also_past_the_count(start, provider, clock, monkeypatch, query):
    monkeypatch.setattr("proxy.admin.listing.MOST_COUNTED", 4)
    proxy, ids = await start("loops: {enabled: false}"), []
    for number in range(11):
        clock.time, provider.brain = number, Say("", call("look").calls, tokens=1000 * (number + 1))
        ids.insert(0, (await proxy.chat(id=f"job-{number}")).conversation)
    pages = [await proxy.admin(f"conversations?{query}&limit=3&offset={offset}") for offset in range(0, 15, 3)]
    assert [row["id"] for page in pages for row in page["conversations"]] == ids
    assert [(page["next_offset"], page["count"], page["has_more_than_count"]) for page in pages[:4]] == [
        (3, 4, True),
        (6, 6, True),
        (9, 9, True),
        (None, 11, False),
    ]
