import asyncio
import hashlib

import pytest

from proxy.server.reload import Reloader
from tests.support.customers import POLICY, as_customer
from tests.support.proxies import TOKEN, loopfuse, policy_text, until

VARIABLES = {"PROVIDER_KEY": "sk-provider", "OLD": "lf-old"}
NEW = {"sha256": hashlib.sha256(b"lf-new").hexdigest()}


async def reload(proxy, policy):
    proxy.source.path.write_text(policy_text(policy))
    await Reloader(proxy.runtime, proxy.source, b"").reload()


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
@pytest.mark.parametrize("upstream", [{"api_key_env": "PROVIDER_KEY"}, {}])
async def test_removing_the_last_key_lets_nobody_in(start, provider, host, upstream):
    keyless = {"upstreams": {"up": {"base_url": provider.url} | upstream}}
    proxy = await start(keyless | {"agents": {"a": {"key_env": "OLD"}}}, VARIABLES, host=host)
    for policy in (keyless, keyless | {"agents": {"a": {}}}):
        await reload(proxy, policy)
        assert "every call gets 401" in proxy.logged()[-1]["message"]
        for key in ("lf-old", "whatever", None):
            assert (await proxy.chat(key=key)).status == (await proxy.send("GET", "/v1/models", key)).status == 401
    assert provider.seen == []
    await reload(proxy, keyless | {"agents": {"a": {"keys": NEW}}})
    assert [(await proxy.chat(key=key)).status for key in ("lf-old", "lf-new")] == [401, 200]


async def test_rotation_drops_no_call_and_keeps_the_conversation_and_its_spend(start, provider, clock):
    proxy = await start({"agents": {"a": {"key_env": "OLD"}}}, VARIABLES)
    provider.go.clear()
    in_flight = asyncio.create_task(proxy.chat(key="lf-old", id="one"))
    await until(lambda: provider.open == 1)
    await reload(proxy, {"agents": {"a": {"keys": [{"env": "OLD", "expires": "2026-12-26"}, NEW]}}})
    provider.go.set()
    answers = [await in_flight]
    clock.time = 12 * 3600 - 1
    answers += [await proxy.chat(key="lf-old", id="one"), await proxy.chat(key="lf-new", id="one")]
    assert {(answer.status, answer.conversation) for answer in answers} == {(200, answers[0].conversation)}
    assert round(await proxy.metric("budget_spent_usd") * 1e9) == provider.bill
    clock.time += 1
    expired = await proxy.chat(key="lf-old")
    assert (expired.status, "expired" in expired.json["error"]["message"]) == (401, True)


async def test_an_expired_key_keeps_the_proxy_closed_and_check_tells_of_it(start, tmp_path):
    proxy = await start({"agents": {"a": {"keys": [NEW | {"expires": "2020-01-01"}]}}})
    assert [(await proxy.chat(key=key)).status for key in ("lf-new", "whatever")] == [401, 401]
    assert "a key of a expired on 2020-01-01" in (await loopfuse(tmp_path, "check", "policy.yaml"))[1]


async def test_the_viewer_token_reads_and_changes_nothing(serve, tmp_path):
    proxy = await serve(POLICY, LOOPFUSE_VIEWER_TOKEN="viewer")
    id = (await proxy.chat(**as_customer("acme"))).conversation
    for path in (
        "conversations",
        f"conversations/{id}",
        "budgets",
        "budgets/free-plan/acme",
        "report",
        "tune",
        "overview",
    ):
        assert (await proxy.send("GET", f"/admin/{path}", "viewer")).status == 200
    for route in (
        f"POST conversations/{id}/stop", f"POST conversations/{id}/resume", f"DELETE conversations/{id}",
        "POST agents/default/pause", "PUT budgets/free-plan/acme", "DELETE budgets/free-plan/acme",
        "DELETE tags/customer/acme",
    ):  # fmt: skip
        method, path = route.split()
        assert (await proxy.send(method, f"/admin/{path}", "viewer", json={"max_usd": 0})).status == 403
    assert (await proxy.chat(**as_customer("acme"))).status == 200
    change = ("budget", "free-plan", "..", "--max-usd", "$7")
    assert "may only read" in (await loopfuse(tmp_path, *change, LOOPFUSE_VIEWER_TOKEN="viewer"))[2]
    assert (await loopfuse(tmp_path, *change, LOOPFUSE_ADMIN_TOKEN=TOKEN))[0] == 0
    listed = (await loopfuse(tmp_path, "budget", LOOPFUSE_VIEWER_TOKEN="viewer"))[1].splitlines()
    assert [line.split()[2::2][:2] for line in listed[1:]] == [["acme", "$0.50"], ["..", "$7.00"]]
    same = {"LOOPFUSE_VIEWER_TOKEN": "x", "LOOPFUSE_ADMIN_TOKEN": "x"}
    assert "of its own" in (await loopfuse(tmp_path, "serve", "--port", "0", "--upstream", proxy.url, **same))[2]


async def test_a_name_that_customers_share_is_shown_with_each_customer(start, tmp_path):
    proxy = await start(POLICY)
    ids = [(await proxy.chat(id="chat-1", **as_customer(name))).conversation for name in ("acme", "bolt")]
    status, _, err = await loopfuse(tmp_path, "show", "chat-1", "--url", proxy.url, LOOPFUSE_ADMIN_TOKEN=TOKEN)
    assert (status, f"{ids[0]}  default  acme" in err, f"{ids[1]}  default  bolt" in err) == (1, True, True)
