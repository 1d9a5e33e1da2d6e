"""Budgets by tag. The provider's bill is the truth."""

import asyncio
import json
from urllib.parse import quote

import pytest
from aiohttp import web

from tests.support.customers import AWKWARD, POLICY, as_customer, bill_of
from tests.support.fleet import Fleet
from tests.support.provider import Say, call
from tests.support.proxies import TOKEN, until

pytestmark = pytest.mark.parametrize("store", ["sqlite", "redis"])
ENDLESS = Say(tokens=10**6)


async def spend_all(proxy, **request):
    while (answer := await proxy.chat(**request)).status == 200:
        pass
    return answer


async def test_200_parallel_calls_over_three_replicas_stay_within_each_cap(start, provider):
    replicas, provider.brain = [await start(POLICY) for _ in range(3)], Say(tokens=400)
    answers = await asyncio.gather(
        *(
            replicas[at % 3].chat(
                f"Question {at}", max_tokens=400, stream=at % 4 == 0, key=f"sk-{at % 7}",
                **as_customer("acme" if at < 200 else "bolt", feature=f"f{at % 5}"),
            )
            for at in range(210)
        )
    )  # fmt: skip
    assert {answer.code for answer in answers[:200]} == {None, "budget_exceeded"}
    assert 0.485e9 < bill_of(provider, "acme") <= 0.5e9
    assert {answer.status for answer in answers[200:]} == {200}
    assert await replicas[0].spent() == provider.bill


async def test_a_window_rolls_over_and_its_stopped_conversations_go_on(start, provider, clock):
    proxy, provider.brain = await start(POLICY), ENDLESS
    stopped = await spend_all(proxy, id="one", **as_customer("acme"))
    assert (stopped.code, stopped.headers["x-loopfuse-limit"]) == ("budget_exceeded", "budgets.free-plan.max_usd")
    assert "acme" not in stopped.raw.decode()
    clock.time = 6.5 * 86400 - 1
    assert (await proxy.chat(id="one", **as_customer("acme"))).code == "budget_exceeded"
    clock.time += 1
    await spend_all(proxy, id="one", **as_customer("acme"))
    assert 0.98e9 < provider.bill <= 1e9


async def test_when_matches_only_its_tags_and_the_untagged_share_an_account(start, provider):
    proxy, provider.brain = await start(POLICY), ENDLESS
    await spend_all(proxy, headers={"x-loopfuse-tags": "plan=free"})
    assert (await proxy.chat(key="sk-other", metadata={"plan": "free"})).code == "budget_exceeded"
    provider.brain = Say()
    for headers in ({}, {"x-loopfuse-tags": "plan=pro"}, {"x-loopfuse-tags": "plan=free, customer=acme"}):
        assert (await proxy.chat(headers=headers)).status == 200


@pytest.mark.parametrize("customer", AWKWARD)
async def test_an_override_holds_on_every_replica_until_it_is_removed(start, provider, clock, customer):
    one, two, provider.brain = await start(POLICY), await start(POLICY), ENDLESS
    path = f"/admin/budgets/free-plan/{quote(customer, safe='')}"
    await spend_all(one, id="one", **as_customer(customer))
    raised = (await one.send("PUT", path, TOKEN, json={"max_usd": 2})).json
    assert (raised["of"], raised["max_usd"], raised["spent_usd"]) == (customer, 2, provider.bill / 1e9)
    await spend_all(two, id="one", **as_customer(customer))
    await spend_all(two, **as_customer(customer + "/"))
    assert 1.98e9 < bill_of(provider, customer) <= 2e9
    assert bill_of(provider, customer + "/") <= 0.5e9
    (use,) = (await two.admin("budgets"))["budgets"]
    assert [(each["of"], each["max_usd"]) for each in use["accounts"]] == [(customer, 2), (customer + "/", 0.5)]
    assert await two.metric("budget_used_ratio") <= 1
    clock.time = 10 * 86400
    assert (await (await start(POLICY)).send("GET", path, TOKEN)).json["remaining_usd"] == 2
    assert (await two.send("DELETE", path, TOKEN)).json["max_usd"] == 0.5
    await one.send("PUT", path, TOKEN, json={"max_usd": 0})
    assert (await two.chat(**as_customer(customer))).code == "budget_exceeded"


async def test_a_bad_override_changes_nothing(start):
    proxy = await start(POLICY)
    for body in ({}, {"max_usd": None}, {"max_usd": -1}, {"max_usd": "1,50"}, {"max_usd": 1, "more": 2}, [1]):
        assert (await proxy.send("PUT", "/admin/budgets/free-plan/acme", TOKEN, json=body)).status == 400
    assert (await proxy.send("PUT", "/admin/budgets/none/acme", TOKEN, json={"max_usd": 1})).status == 404
    assert (await proxy.admin("budgets"))["budgets"][0]["accounts"] == []


@pytest.mark.parametrize("own", ["", "customer=acme", "feature=search"])
async def test_a_sub_agent_spends_its_conversations_customer(start, provider, own):
    fleet = Fleet([await start(POLICY), await start(POLICY)], provider)
    await fleet.next.send("PUT", "/admin/budgets/free-plan/acme", TOKEN, json={"max_usd": 0.2})
    task = "Find every overdue invoice of the last quarter, and list them by supplier."
    first = await fleet.agent("Tidy the books.", **as_customer("acme")).step(call("delegate", task=task))
    answers = await fleet.agent(task, "You search invoices.", headers={"x-loopfuse-tags": own}).run(
        Say("", call("look", at="it").calls, tokens=2000)
    )
    assert (answers[-1].conversation, answers[-1].code) == (first.conversation, "budget_exceeded")
    assert provider.bill <= 0.2e9
    (row,) = (await fleet.next.admin("report?by=customer"))["rows"]
    assert (row["customer"], row["cost_usd"]) == ("acme", provider.bill / 1e9)


async def test_a_key_with_a_fixed_customer_spends_and_sees_only_its_own(start, provider):
    keys = [{"env": "ACME", "tags": {"customer": "acme"}}, {"env": "BOLT", "tags": {"customer": "bolt"}}]
    agents = {"shop": {"tags": {"plan": "free"}, "keys": keys}, "office": {"key_env": "OFFICE"}}
    budgets = [*POLICY["budgets"], {"name": "all", "scope": "tag", "tag": "plan", "max_usd": 90}]
    proxy = await start(POLICY | {"agents": agents, "budgets": budgets}, {"ACME": "a", "BOLT": "b", "OFFICE": "o"})
    claim = as_customer("bolt", plan="pro")
    mine, theirs = await proxy.chat(key="a", id="same", **claim), await proxy.chat("Hello there", key="b", id="same")
    assert mine.conversation != theirs.conversation
    headers = claim["headers"] | {"x-conversation-id": "same"}
    seen = (await proxy.send("GET", "/v1/loopfuse/balance", "a", headers)).json
    spent = provider.seen[0].cost / 1e9
    assert [(each["name"], each["of"], each["spent_usd"]) for each in seen["budgets"]] == [
        ("free-plan", "acme", spent),
        ("all", None, None),
    ]
    assert (seen["remaining_usd"], seen["conversation"]["spent_usd"]) == (0.5 - spent, spent)
    seen = (await proxy.send("GET", "/v1/loopfuse/balance", "o", as_customer("bolt")["headers"])).json
    assert [each["spent_usd"] for each in seen["budgets"]] == [provider.seen[1].cost / 1e9, provider.bill / 1e9]
    assert (await proxy.send("GET", "/v1/loopfuse/balance", "wrong")).status == 401


async def test_warnings_and_stops_name_the_customer_but_metrics_do_not(start, provider, another_provider):
    hook = await another_provider()
    hook.brain = lambda seen: web.Response()
    proxy, provider.brain = await start(POLICY | {"alerts": [{"url": hook.url}]}), ENDLESS
    for customer in ("Müller/Söhne", "bolt"):
        await spend_all(proxy, **as_customer(customer))
    await proxy.idle()
    await until(lambda: not proxy.runtime.observer.alerts._pending)
    for event in ("budget_warning", "stop"):
        alerts = [seen.body for seen in hook.seen if seen.body["event"] == event]
        assert {(each["budget"], each["of"]) for each in alerts} == {
            ("free-plan", "Müller/Söhne"),
            ("free-plan", "bolt"),
        }
        assert all(each["of"] in each["text"] for each in alerts)
    assert b"bolt" not in (await proxy.send("GET", "/metrics")).raw
    assert json.dumps(proxy.logged()).count("bolt") > 0


async def test_two_customers_who_use_one_id_have_a_conversation_each(start, provider):
    proxy, provider.brain = await start(POLICY | {"conversation": {"max_usd": 0.1}}), ENDLESS
    stopped, provider.brain = await spend_all(proxy, id="chat-1", **as_customer("acme")), Say()
    bolt = {"headers": {"x-loopfuse-tags": "customer=bolt", "x-conversation-id": "chat-1"}}
    answers = [await proxy.chat(**bolt) for _ in range(2)]
    assert {(answer.status, answer.conversation) for answer in answers} == {(200, answers[0].conversation)}
    rows = {row["id"]: row["tags"] for row in (await proxy.admin("conversations?q=chat-1"))["conversations"]}
    assert rows == {
        stopped.conversation: {"customer": "acme", "plan": "free"},
        answers[0].conversation: {"customer": "bolt"},
    }
    seen = (await proxy.send("GET", "/v1/loopfuse/balance", **bolt)).json
    assert seen["conversation"]["spent_usd"] == float(answers[1].headers["x-loopfuse-spent-usd"])


async def test_a_customer_who_changes_plan_keeps_their_conversations(start):
    def on(plan):
        return POLICY | {"agents": {"shop": {"keys": [{"env": "KEY", "tags": {"customer": "acme", "plan": plan}}]}}}

    answers = [await (await start(on(plan), {"KEY": "k"})).chat(key="k", id="one") for plan in ("free", "pro")]
    assert answers[0].conversation == answers[1].conversation
