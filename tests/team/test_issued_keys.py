"""Keys that are issued into the ledger."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing

import pytest
import redis

from proxy.cli.summary import limits_lines
from proxy.ledger.issued_keys import IssuedKey, save_keys
from proxy.ledger.keyring import Keyring
from proxy.policy.load import parse_policy
from proxy.policy.settings import key_digest, new_key
from tests.support.issued import ANN, TEAM, as_admin, issue
from tests.support.proxies import TOKEN, loopfuse, policy_text, until

both_ledgers = pytest.mark.parametrize("store", ["sqlite", "redis"])


async def trouble(proxy, key):
    answer = await proxy.chat(key=key)
    assert (answer.status, answer.code) == (401, "invalid_api_key")
    return answer.json["error"]["message"]


async def refuses(proxy, key):
    return (await proxy.chat(key=key)).status == 401


@both_ledgers
async def test_each_name_is_a_caller_of_its_own_at_every_proxy(start, provider, clock):
    one, other = await start(TEAM), await start(TEAM)
    assert await refuses(one, "sk-caller")
    bob = await issue(one, "bob@acme.test", tags={"Team": "web", "site": "berlin"})
    eve = await issue(one, "eve")
    bobs = await other.chat(id="same", key=bob["key"], headers={"x-loopfuse-tags": "key=eve,team=ops"})
    await as_admin(one, "PUT", "budgets/each/bob@acme.test", {"max_usd": 0})
    assert (await other.chat("More", key=bob["key"])).code == "request_too_costly"
    eves = await other.chat(id="same", key=eve["key"])
    assert (bobs.status, eves.status) == (200, 200)
    assert bobs.conversation != eves.conversation
    rows = (await other.admin("report?by=key,team,site"))["rows"]
    cost = await other.spent() / 2e9
    assert {(row["key"], row["team"], row["site"], row["cost_usd"]) for row in rows} == {
        ("bob@acme.test", "web", "berlin", cost),
        ("eve", "", "", cost),
    }
    await issue(one, "idle")
    listed = [(key["name"], key["last_used_at"], key["spent_usd"]) for key in (await one.admin("keys"))["keys"]]
    assert listed == [("bob@acme.test", clock.now(), cost), ("eve", clock.now(), cost), ("idle", None, 0)]


@both_ledgers
async def test_a_rotation_keeps_the_spend_and_can_be_seen_to_end(start, tmp_path):
    proxy = await start(TEAM)
    old = await issue(proxy, "bob")
    await proxy.chat(key=old["key"])
    new = await issue(proxy, "bob")
    assert new["older_live_keys"] == [old["id"]]
    await proxy.chat("Again", key=old["key"])
    await as_admin(proxy, "DELETE", f"keys/bob?id={old['id']}")
    assert "revoked" in await trouble(proxy, old["key"])
    await proxy.chat("Anew", key=new["key"])
    assert (await proxy.admin("budgets/each/bob"))["spent_usd"] == await proxy.spent() / 1e9
    calls = [(line["key"], line["key_id"], line["status"]) for line in proxy.logged() if line["event"] == "call"]
    assert calls == [*[("bob", old["id"], 200)] * 2, ("bob", old["id"], 401), ("bob", new["id"], 200)]
    kept = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()) + proxy.log.getvalue()
    assert key_digest(new["key"]).encode() in kept
    assert new["key"].encode() not in kept


async def test_the_log_names_the_policys_keys_which_share_one_account(start):
    keys = f"[{{env: OLD_KEY}}, {{sha256: '{key_digest('new')}'}}]"
    proxy = await start(f"agents: {{ci: {{keys: {keys}}}}}", {"OLD_KEY": "old"})
    for key in ("old", "new"):
        await proxy.chat(key, key=key)
    assert [line["key"] for line in proxy.logged()] == ["OLD_KEY", key_digest("new")[:8]]
    assert [account["of"] for account in (await proxy.admin("budgets"))["budgets"][0]["accounts"]] == ["agent-ci"]


def test_the_banner_says_who_shares_an_account():
    policy = parse_policy(b"agents: {ci: {key_env: A}, devs: {issued_keys: true, budgets: {name: own, max_usd: 1}}}")
    assert [text for kind, text in limits_lines(policy) if kind == "budget"] == [
        "daily: $100.00 a day for each issued key's name, and for each agent's listed keys together",
        "agent devs, own: $1.00 a day for each issued key's name",
    ]


async def test_a_name_cannot_pass_for_an_agent(start):
    proxy = await start(TEAM + "  ci: {key_env: CI_KEY}", {"CI_KEY": "ci"})
    namesake = await issue(proxy, "agent-ci")
    await proxy.chat(key="ci")
    await proxy.chat(key=namesake["key"])
    assert len((await proxy.admin("budgets"))["budgets"][0]["accounts"]) == 2


async def test_a_key_ends_with_its_date_or_its_agents_setting(start, clock):
    proxy = await start(TEAM)
    brief, lasting = await issue(proxy, "temp", expires="2026-12-26"), await issue(proxy, "bob")
    assert (await proxy.chat(key=brief["key"])).status == 200
    clock.time += 86400
    assert "expired" in await trouble(proxy, brief["key"])
    proxy.runtime.use(proxy.source.load(b"agents: {devs: {}}", had_keys=True))
    assert "no longer" in await trouble(proxy, lasting["key"])


@pytest.mark.parametrize(
    "fields",
    [
        {"agent": "nobody"},
        {"name": ".."},
        {"name": "bob\n"},
        {"name": None},
        {"expires": "2020-01-01"},
        {"expires": "soon"},
        {"expires": "30"},
        {"tags": {"key": "eve"}},
        {"tags": {"a,b": "c"}},
        {"tags": {"team": ""}},
        {"budget": 5},
    ],
)
async def test_a_bad_request_issues_nothing(start, fields):
    proxy = await start(TEAM)
    answer = await proxy.send("POST", "/admin/keys", ANN, json={"agent": "devs", "name": "bob"} | fields)
    assert answer.status == 400
    assert (await proxy.admin("keys"))["keys"] == (await proxy.admin("audit"))["entries"] == []


@both_ledgers
async def test_a_revocation_reaches_another_proxy_in_two_seconds(start):
    one, other = await start(TEAM), await start(TEAM)
    bob = await issue(one, "bob")
    assert not any(await asyncio.gather(*(refuses(other, bob["key"]) for _ in range(10))))
    await as_admin(one, "DELETE", "keys/bob")
    await until(lambda: refuses(other, bob["key"]), seconds=2)
    assert "revoked" in await trouble(other, bob["key"])


@pytest.mark.parametrize("store", ["redis"])
async def test_made_up_keys_do_not_load_the_ledger(start, redis_server):
    proxy = await start(TEAM)
    keys = [new_key() for _ in range(1200)]
    await save_keys(
        proxy.runtime.ledger.journals, [IssuedKey(digest=key_digest(k), name="a", agent="devs") for k in keys]
    )
    assert not await refuses(proxy, keys[-1])
    with redis.Redis.from_url(redis_server.url) as server:
        server.config_resetstat()
        started = time.monotonic()
        assert all(await asyncio.gather(*(refuses(proxy, new_key()) for _ in range(300))))
        counts = server.info("commandstats")
    seconds = time.monotonic() - started + 1
    assert counts["cmdstat_lrange"]["calls"] <= 8 * seconds
    assert counts.get("cmdstat_evalsha", {"calls": 0})["calls"] <= 8 * seconds


@pytest.mark.parametrize("store", ["redis"])
async def test_the_proxy_stays_closed_while_its_ledger_is_away_or_lost(start, redis_server):
    proxy = await start(TEAM + "on_ledger_failure: allow")
    bob, eve = await issue(proxy, "bob"), await issue(proxy, "eve")
    await as_admin(proxy, "DELETE", "keys/eve")
    with redis.Redis.from_url(redis_server.url) as server:
        server.flushall()
    await until(lambda: refuses(proxy, bob["key"]))
    bob = await issue(proxy, "bob")
    redis_server.kill()
    statuses = [(await proxy.chat(key=key)).status for key in (bob["key"], eve["key"], new_key(), "sk-caller", "")]
    assert statuses == [200, 401, 401, 401, 401]


async def test_an_older_backup_does_not_revive_a_revoked_key(start, tmp_path):
    proxy = await start(TEAM)
    bob = await issue(proxy, "bob")
    await as_admin(proxy, "DELETE", "keys/bob")
    with closing(sqlite3.connect(tmp_path / "ledger.db", isolation_level=None)) as database:
        database.execute("DELETE FROM journals WHERE journal = 'keys' AND place = 1")
    await proxy.runtime.keyring.poll()
    assert "revoked" in await trouble(proxy, bob["key"])
    stored = Keyring(proxy.runtime.ledger)
    await stored.refresh()
    assert [key.status(0) for key in stored.by_digest.values()] == ["revoked"]


async def test_the_commands_work_before_a_proxy_starts_and_with_workers(serve, tmp_path):
    async def command(*arguments, **environment):
        status, out, err = await loopfuse(tmp_path, *arguments, "--ledger", "l.db", **environment)
        assert status == 0, err
        return out

    made = await command("key", "new", "--agent", "devs", "--name", "bob", "--tag", "team=web", "--json")
    key = json.loads(made)["key"]
    proxy = await serve(TEAM, "--workers", "2", "--ledger", "l.db")

    async def statuses():
        calls = [proxy.chat(key=key, headers={"Connection": "close"}) for _ in range(10)]
        return {answer.status for answer in await asyncio.gather(*calls)}

    assert await statuses() == {200}
    assert "Revoked for bob" in await command("key", "revoke", "bob", LOOPFUSE_ADMIN_TOKEN=ANN)
    listed = await command("key", "list", LOOPFUSE_ADMIN_TOKEN=TOKEN)
    assert ("revoked" in listed, "team=web" in listed, "never" in listed) == (True, True, False)
    trail = await command("audit", LOOPFUSE_ADMIN_TOKEN=TOKEN)
    assert "ann" in trail.splitlines()[1]
    assert "status: live -> revoked" in trail
    assert await statuses() == {401}

    async def reloads():
        return (await proxy.admin("audit?action=policy_reload"))["entries"]

    (tmp_path / "policy.yaml").write_text(policy_text(TEAM.replace("max_usd: 5", "max_usd: 7")))
    await until(reloads)
    assert "budgets.each.max_usd: 5 -> 7" in await command("audit", LOOPFUSE_ADMIN_TOKEN=TOKEN)
    assert len(await reloads()) == 1


async def test_an_email_address_with_an_apostrophe_names_a_key(start):
    proxy = await start(TEAM)
    name = "sean.o'brien@corp.test"
    key = (await issue(proxy, name))["key"]
    assert (await proxy.chat(key=key)).status == 200
    await as_admin(proxy, "DELETE", f"keys/{name}")
    assert (await proxy.chat(key=key)).status == 401
