import asyncio
import csv
import io
import itertools
import json
import random
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest
import redis
from aiohttp import web

from proxy.ledger.sums import hour_sheet
from tests.support.customers import AWKWARD, POLICY, as_customer, bill_of
from tests.support.histories import native, play
from tests.support.provider import Say, call, error
from tests.support.proxies import TOKEN, loopfuse, until

pytestmark = pytest.mark.parametrize("store", ["sqlite", "redis"])
DAYS = {0: "2026-12-25", 6: "2026-12-31", 7: "2027-01-01", 40: "2027-02-03"}


async def test_every_report_adds_up_to_the_providers_bill(start, provider, clock):
    proxies, chance, truth = [await start(POLICY), await start(POLICY)], random.Random(1), []
    for after, day in DAYS.items():
        clock.time = after * 86400
        for _ in range(25):
            customer, model = chance.choice([*AWKWARD, ""]), chance.choice(["big", "small"])
            provider.brain = Say(tokens=chance.randrange(1, 90), cached=chance.randrange(4))
            await chance.choice(proxies).chat(model=model, **as_customer(customer) if customer else {})
            fields = {"day": day, "customer": customer, "model": model, "agent": "default", "upstream": "upstream"}
            truth.append(fields | {"cost": provider.seen[-1].cost, "cached": provider.brain.cached})
    await proxies[1].runtime.upkeep()
    periods = {
        "month=2026-12": ("2026-12-01", "2026-12-31"), "month=last": ("2027-01-01", "2027-01-31"),
        "days=400": ("0", "9"),
        "from=2026-12-31&to=2027-01-31": ("2026-12-31", "2027-01-31"), "from=2027-02-01": ("2027-02-01", "9"),
    }  # fmt: skip
    groupings = (["customer", "model"], ["day", "customer"], ["upstream", "agent"], ["day"])
    filters = ({}, {"model": "small"}, {"customer": AWKWARD[2]}, {"customer": ""}, {"agent": "nobody"})
    for (period, (first, last)), by, wanted in itertools.product(periods.items(), groupings, filters):
        query = [period, *(f"by={name}" for name in by), *(f"{name}={quote(value)}" for name, value in wanted.items())]
        report, bill, found = await proxies[0].admin("report?" + "&".join(query)), Counter(), Counter()
        for each in truth:
            if first <= each["day"] <= last and wanted.items() <= each.items():
                key = tuple(each[name] for name in by)
                bill.update({(key, "cost"): each["cost"], (key, "calls"): 1, (key, "cached"): each["cached"]})
        for row in report["rows"]:
            key = tuple(row[name] for name in by)
            found[key, "cost"], found[key, "calls"] = round(row["cost_usd"] * 1e9), row["calls"]
            found[key, "cached"] = row["cached_tokens"]
        assert found == bill, query
        assert round(report["total"]["cost_usd"] * 1e9) == sum(n for (_, what), n in bill.items() if what == "cost")


async def test_a_bad_query_is_a_400(start):
    proxy = await start(POLICY)
    for query in (
        "colour=red", "by=colour", "by=", "month=2026-13", "month=", "from=1/2/2026", "from=2026-12-02&to=2026-12-01",
        "month=last&days=3", "from=2020-01-01", "from=2026-12-01&from=2026-12-02", "format=xml", "day=2026-12-01",
    ):  # fmt: skip
        assert (await proxy.send("GET", f"/admin/report?{query}", TOKEN)).status == 400, query


async def test_reasoning_estimates_and_the_providers_request_ids(start, provider):
    proxy = await start(POLICY)
    usage = {"prompt_tokens": 10, "completion_tokens": 50, "completion_tokens_details": {"reasoning_tokens": 30}}
    body = {"choices": [{"message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}], "usage": usage}
    provider.script += [error(500, x_request_id="req_1"), web.json_response(body, headers={"request-id": "req_2"})]
    await proxy.chat(**as_customer("acme"))
    line = proxy.logged()[-1]
    assert (line["request_id"], line["earlier_request_ids"], line["reasoning_tokens"]) == ("req_2", ["req_1"], 30)
    provider.script.append(Say(fault="no_usage"))
    await proxy.chat(max_tokens=50, **as_customer("acme"))
    estimate = proxy.logged()[-1]["nanousd"]
    for by in ("customer", "day"):
        (row,) = (await proxy.admin(f"report?by={by}"))["rows"]
        assert (row["reasoning_tokens"], row["estimated_usd"]) == (30, estimate / 1e9)
        assert row["estimated_share"] == round(estimate / (estimate + line["nanousd"]), 4)


async def test_a_dead_proxys_estimate_is_its_customers_until_the_truth_replaces_it(start, provider, clock):
    frozen, other = await start(POLICY), await start(POLICY)
    provider.go.clear()
    in_flight = asyncio.create_task(frozen.chat(**as_customer("acme")))
    await until(lambda: provider.open)
    async with frozen.runtime.books._one_upkeep:
        for _ in range(8):
            clock.time += 10
            await other.runtime.upkeep()
        (row,) = (await other.admin("report?by=customer"))["rows"]
        assert (row["customer"], row["estimated_share"]) == ("acme", 1)
    provider.go.set()
    await in_flight
    for by in ("customer", "day"):
        (row,) = (await frozen.admin(f"report?by={by}"))["rows"]
        assert (row["cost_usd"], row["estimated_usd"]) == (provider.bill / 1e9, 0)


async def test_a_stopped_run_counts_once_however_often_it_tries(start, provider):
    proxy, provider.brain = await start(POLICY), Say(tokens=10**6)
    await asyncio.gather(*(proxy.chat(id="one", **as_customer("acme")) for _ in range(20)))
    total = (await proxy.admin("report"))["total"]
    assert (total["stops"], total["refused_calls"]) == (1, 20 - len(provider.seen))


async def test_a_spent_cap_is_one_stop_however_many_messages_waited_for_it(start, provider):
    proxy, provider.brain = await start("conversation: {max_usd: 0.5}"), Say(tokens=10**6)
    provider.go.clear()
    calls = [asyncio.create_task(proxy.chat("Write it all.", id="one", max_tokens=10**6))]
    await until(lambda: provider.open)
    for text in ("Is it ready?", "Make it shorter.", "Add a title."):
        calls.append(asyncio.create_task(proxy.chat(text, id="one")))
        await until(lambda: proxy.runtime.books.waiting == len(calls) - 1)
    provider.go.set()
    answers = await asyncio.gather(*calls)
    assert [answer.code for answer in answers] == [None, *["budget_exceeded"] * 3]
    assert (await proxy.admin("report"))["total"]["stops"] == await proxy.metric("new_stops_total") == 1
    await proxy.admin(f"conversations/{answers[0].conversation}/resume", {})
    assert (await proxy.chat("Go on.", id="one")).code == "budget_exceeded"
    assert (await proxy.admin("report"))["total"]["stops"] == 2


@pytest.mark.parametrize(
    ("limits", "code"),
    [
        ("{}", "loop_detected"),
        ("{max_steps: 3}", "step_limit"),
        ("{max_usd: 0.04}", "budget_exceeded"),
        ("{max_usd: 0.001}", "request_too_costly"),
    ],
)
async def test_shadow_mode_shows_what_enforcing_does(start, provider, clock, tmp_path, limits, code):
    provider.brain = Say("", call("status", job="42").calls, tokens=250 if "usd" in limits else None)
    policy = f"conversation: {limits}\nloops: {{nudge: false}}"  # as only an enforced run would pay for its nudges
    enforced = await play(await start(policy), native, lambda step: "pending", 12)
    enforced_bill, clock.time = provider.bill, 86400
    proxy = await start(policy, shadow=True)
    await play(proxy, native, lambda step: "pending", 12)
    total, row = (await proxy.admin("report?days=1"))["total"], (await proxy.admin("conversations"))["conversations"][0]
    assert enforced[-1].code == row["would_stop"]["code"] == code
    assert (total["stops"], total["would_stops"], total["would_refuse_calls"]) == (0, 1, 13 - len(enforced))
    assert total["would_save_usd"] == row["would_stop"]["saved_usd"]
    assert total["would_save_usd"] == pytest.approx((provider.bill - 2 * enforced_bill) / 1e9, rel=0.1)
    variables = {"LOOPFUSE_URL": proxy.url, "LOOPFUSE_ADMIN_TOKEN": TOKEN}
    assert "WOULD STOP" in (await loopfuse(tmp_path, "report", **variables))[1]
    assert f"{code} after step {len(enforced) - 1}" in (await loopfuse(tmp_path, "ps", **variables))[1]


async def test_the_command_gives_the_same_with_no_proxy_running(serve, provider, tmp_path, store, request):
    ledger = request.getfixturevalue("redis_server").url if store == "redis" else tmp_path / "ledger.db"
    proxy = await serve(POLICY, "--ledger", ledger)
    for customer in AWKWARD:
        await proxy.chat(**as_customer(customer))
    command = ("report", "--ledger", ledger, "--by", "customer", "--by", "model", "--month", "this")
    _, live, _ = await loopfuse(tmp_path, *command, "--csv", LOOPFUSE_ADMIN_TOKEN=TOKEN)
    proxy.process.terminate()
    await proxy.process.wait()
    assert await loopfuse(tmp_path, *command, "--csv") == (0, live, "")
    cells = {row["customer"] for row in csv.DictReader(io.StringIO(live, newline=""))}
    assert cells == {f"'{name}" if name[0] == "=" else name for name in AWKWARD}
    report = json.loads((await loopfuse(tmp_path, *command, "--tag", f"customer={AWKWARD[1]}", "--json"))[1])
    assert report["total"]["cost_usd"] == bill_of(provider, AWKWARD[1]) / 1e9
    table = (await loopfuse(tmp_path, *command))[1]
    assert ("Müller/Söhne" in table, len(table.splitlines())) == (True, len(AWKWARD) + 3)
    status, _, err = await loopfuse(tmp_path, *command, "--by", "colour")
    assert (status, "by must be one of" in err) == (1, True)


async def test_reading_an_older_ledger_leaves_it_as_it_was(tmp_path, store):
    path = tmp_path / "old.db"
    with closing(sqlite3.connect(path)) as database:
        database.executescript((Path(__file__).parents[1] / "stored" / "ledger-1.sql").read_text())
    before = path.read_bytes()
    _, out, _ = await loopfuse(tmp_path, "report", "--ledger", path, "--month", "2026-12", "--json")
    assert (json.loads(out)["total"]["cost_usd"], path.read_bytes()) == (0.004672, before)
    status, _, err = await loopfuse(tmp_path, "report", "--ledger", "typo.db")
    assert (status, "there is no ledger" in err, (tmp_path / "typo.db").exists()) == (1, True, False)


def stored_bytes(store, tmp_path, request):
    if store == "sqlite":
        return b"".join(path.read_bytes() for path in tmp_path.glob("ledger.db*"))
    with redis.Redis.from_url(request.getfixturevalue("redis_server").url) as server:
        server.config_set("rdbcompression", "no")
        return b"".join(key + (server.dump(key) or b"") for key in server.scan_iter())


async def test_erasing_a_customer_leaves_nothing_of_them_and_the_bill_whole(start, provider, tmp_path, store, request):
    proxy, provider.brain = await start(POLICY), call("delegate", task="Look into the matter of the missing invoices.")
    ids = {name: (await proxy.chat(**as_customer(name))).conversation for name in ("ERASED", "ERASED2")}
    await proxy.chat(id="erased-name", **as_customer("ERASED", feature="search"))
    await proxy.send("PUT", "/admin/budgets/free-plan/ERASED", TOKEN, json={"max_usd": 9})
    provider.go.clear()
    in_flight = asyncio.create_task(proxy.chat(id="erased-name"))
    await until(lambda: provider.open)
    assert (await proxy.send("DELETE", "/admin/tags/customer/ERASED", TOKEN)).status == 409
    provider.go.set()
    await in_flight
    assert (await proxy.send("DELETE", "/admin/tags/customer/ERASED", TOKEN)).json == {"erased_conversations": 2}
    left = stored_bytes(store, tmp_path, request)
    assert left.count(b"ERASED") == left.count(b"ERASED2") > 0
    assert (b"erased-name" in left, ids["ERASED"].encode() in left) == (False, False)
    for period in ("month=this", "days=2"):
        rows = (await proxy.admin(f"report?by=customer&{period}"))["rows"]
        kept = bill_of(provider, "ERASED2")
        assert {row["customer"]: round(row["cost_usd"] * 1e9) for row in rows} == {
            "": provider.bill - kept,
            "ERASED2": kept,
        }
    variables = {"LOOPFUSE_URL": proxy.url, "LOOPFUSE_ADMIN_TOKEN": TOKEN}
    assert (await loopfuse(tmp_path, "erase", ids["ERASED2"][:8], **variables))[0] == 0
    assert ids["ERASED2"].encode() not in stored_bytes(store, tmp_path, request)
    assert (await proxy.admin("budgets"))["budgets"][0]["spent_usd"] == kept / 1e9


async def test_tags_leave_the_reports_after_thirteen_months(start, provider, clock, tmp_path, store, request):
    proxy = await start(POLICY)
    await proxy.chat(**as_customer("acme"))
    for days, customer in ((402, "acme"), (403, "")):  # the last of January 2028, and the day after
        clock.time = days * 86400
        await proxy.runtime.upkeep()
        (row,) = (await proxy.admin("report?by=customer&month=2026-12"))["rows"]
        assert (row["customer"], row["cost_usd"]) == (customer, provider.bill / 1e9)
    if store == "sqlite":
        assert await proxy.runtime.ledger.sheet("2026-12") == {}
    else:
        with redis.Redis.from_url(request.getfixturevalue("redis_server").url) as server:
            kept_for = server.zscore("loopfuse:due", "loopfuse:g:2026-12") - server.time()[0]
            assert 428 * 86400 < kept_for <= 430 * 86400 + 1


async def test_spend_by_minute_is_kept_for_two_days(start, provider, clock, store, request):
    proxy = await start()
    await proxy.chat()
    await proxy.runtime.upkeep()
    assert (await proxy.admin("overview"))["spend_by_minute"][-1]["usd"] == provider.bill / 1e9
    sheet = hour_sheet(int(clock.now() // 3600))
    if store == "redis":
        with redis.Redis.from_url(request.getfixturevalue("redis_server").url) as server:
            kept_for = server.zscore("loopfuse:due", f"loopfuse:g:{sheet}") - server.time()[0]
            assert 47 * 3600 < kept_for <= 48 * 3600 + 1
        return
    for hours, rows in ((48, 1), (49, 0)):
        clock.time = hours * 3600
        await proxy.runtime.upkeep()
        assert len(await proxy.runtime.ledger.sheet(sheet)) == rows
