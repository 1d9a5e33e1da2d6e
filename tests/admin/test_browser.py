"""The dashboard in a real browser. On Redis, the page is one replica's and the calls go to both."""

import csv

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.customers import POLICY, as_customer
from tests.support.fleet import STUCK, word
from tests.support.histories import native, play
from tests.support.provider import Say, call
from tests.support.proxies import TOKEN, until

TAG = "<img src=x onload=alert(1)>"
LAPTOP = {"width": 1280, "height": 800}
PHONE = {"width": 360, "height": 740}
on_both = pytest.mark.parametrize("store", ["sqlite", "redis"])
expect.set_options(timeout=20_000)


@pytest.fixture
async def page(chromium):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.connect_over_cdp(chromium)
        opened, errors = await browser.new_page(viewport=LAPTOP), []
        opened.on("pageerror", lambda error: errors.append(error))
        opened.on("console", lambda message: errors.append(message.text) if "Security Policy" in message.text else None)
        opened.on("dialog", lambda dialog: dialog.accept())
        yield opened
        await opened.context.close()
    assert not errors


async def visit(page, proxies, address=""):
    for proxy in proxies:
        await proxy.runtime.upkeep()
    await page.goto(f"{proxies[0].url}/dashboard#token={TOKEN}&{address}")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def names(page):
    return await page.locator("#conversations tbody a").all_inner_texts()


@on_both
async def test_find_a_loop_read_why_stop_it_and_resume_it(replicas, provider, page):
    proxies, requests = await replicas("capture: calls.jsonl"), []
    proxy = proxies[-1]
    await proxy.chat("A healthy task")
    provider.brain = call(TAG, job="42")
    history = (await play(proxy, native, lambda step: f"{TAG} pending", 5))[-1].history
    page.on("request", lambda request: requests.append(request.url))
    await visit(page, proxies)
    await page.get_by_role("row").filter(has_text="looping").click()
    detail = page.locator("#detail")
    await expect(detail).to_contain_text("Flagged as looping: it made the same call and got the same result.")
    await expect(detail.locator("tr.repeating")).to_have_count(4)
    await expect(detail.locator("code").first).to_have_text(TAG)
    await expect(detail.locator("dd").first).to_have_text(f"{TAG} pending")
    await expect(page.locator("#step")).to_contain_text("nudged The model was told that it is repeating itself.")
    assert await detail.locator("dd").last.inner_text() in provider.seen[-1].body["messages"][-1]["content"]
    assert await detail.locator("img").count() == 0
    await page.keyboard.press("ArrowUp")
    await expect(page.locator("#step h3")).to_contain_text("Step 4")

    await button(page, "Stop").press("Enter")
    await expect(detail).to_contain_text("An operator stopped this run.")
    await page.keyboard.press("Enter")
    assert [(await proxy.chat(history)).code for _ in range(3)] == ["stopped_by_operator"] * 3
    await expect(page.locator("#spend")).to_contain_text("1 stop3 refused calls")
    await page.get_by_label("Dollars to add").fill("5")
    await page.keyboard.press("Enter")
    await expect(detail).to_contain_text("of $30.00")
    assert (await proxy.chat(history)).status == 200
    assert all(url.startswith(proxies[0].url) for url in requests)
    assert TOKEN not in page.url


@pytest.mark.parametrize("pasted", [f"“{TOKEN}” ", f"'{TOKEN}'"])
async def test_signing_in(start, page, pasted):
    proxy = await start()
    await page.goto(f"{proxy.url}/dashboard#token=ab%")
    for token, shown in (
        ("wrong", "not this proxy's admin token"),
        ("tö€ken", "only plain letters"),
        (pasted, "Nothing here yet"),
    ):
        await page.get_by_label("Admin token").fill(token)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(shown)).to_be_visible()


async def stop_while_away(start, provider, page):
    """Presses Stop on the conversation `one` while the page can't reach its proxy."""
    proxy, provider.brain = await start(), STUCK
    await visit(page, [proxy], f"id={(await proxy.chat(id='one')).conversation}")
    await expect(button(page, "Stop")).to_be_visible()
    await page.route("**/admin/**", lambda route: route.abort())
    await button(page, "Stop").click()
    return proxy


async def test_a_stop_while_the_proxy_is_away_is_sent_when_it_is_back(start, provider, page):
    proxy = await stop_while_away(start, provider, page)
    await expect(page.get_by_role("alert")).to_contain_text("Not yet done: stop one.")
    await page.unroute("**/admin/**")
    await expect(page.get_by_role("alert")).to_be_hidden()
    assert (await proxy.chat(id="one")).code == "stopped_by_operator"


@on_both
async def test_an_amount_is_one_conversations_and_a_mistake_is_told_beside_it(replicas, provider, page):
    proxies, provider.brain = await replicas(), Say(tokens=10**6)
    for name in ("first", "second") * 2:
        await proxies[-1].chat(id=name, headers={"x-loopfuse-max-usd": "0.03"})
    await visit(page, proxies)
    amount, detail = page.get_by_label("Dollars to add"), page.locator("#detail")
    await page.get_by_role("link", name="first").click()
    await amount.fill("50")
    await button(page, "Close").click()
    await page.get_by_role("link", name="second").click()
    await button(page, "Resume").click()
    await expect(page.locator("#said")).to_contain_text("It still can't go on")
    await expect(detail).to_contain_text("of $0.03")
    await expect(detail).to_contain_text("stopped: budget")
    await amount.fill("1,50")
    await amount.press("Enter")
    await expect(page.locator("#said")).to_contain_text("with a point, and no comma")
    await expect(page.locator("#said")).to_be_in_viewport()
    await expect(amount).to_have_value("1,50")
    await button(page, "Pause default").click()
    await expect(detail).to_contain_text("Its agent, default, is paused.")
    await button(page, "Resume default").click()
    await amount.fill("$1.50")
    await amount.press("Enter")
    await expect(page.locator("#detail-head")).to_contain_text("running")
    await expect(detail).to_contain_text("of $1.53")


@on_both
async def test_searching_and_an_address_that_keeps_it(replicas, provider, page):
    proxies = await replicas(POLICY)
    ids = [
        (await proxies[at % len(proxies)].chat(id=f"job-{at}", **as_customer(TAG if at < 3 else "b"))).conversation
        for at in range(60)
    ]
    await visit(page, proxies)
    await expect(page.locator("#found")).to_have_text("1 to 25 of 60 conversations")
    await page.get_by_label("Search").fill("nothing like it")
    await expect(page.locator("#conversations")).to_have_text("No conversations match.")
    await page.get_by_label("Search").fill("job-1")
    await page.get_by_text("More filters").click()
    await page.get_by_label("Tag", exact=True).fill(f"customer={TAG}")
    await page.get_by_label("Active from").fill("2026-12-25")
    await expect(page.locator("#found")).to_have_text("1 conversation")
    await page.reload()
    await expect(page.get_by_label("Tag", exact=True)).to_have_value(f"customer={TAG}")
    await expect(page.locator("#conversations tbody tr")).to_contain_text([f"job-1default · big · customer={TAG}"])
    await page.goto(f"{proxies[0].url}/dashboard#{ids[41][:8]}")
    await expect(page.locator("#detail-head")).to_contain_text("job-41finisheddefault · big · 1 step ·")


@on_both
async def test_threads_shadow_findings_and_a_long_timeline(start_fleet, provider, page, store):
    fleet = await start_fleet("{mode: shadow, conversation: {max_steps: 5}}")
    main, task = fleet.agent("Tidy the books.", id="books"), "Find every overdue invoice of the last quarter for me."
    id = (await main.step(call("delegate", task=task))).conversation
    await fleet.agent(task, "You search.", id="books").run(most=2)
    for _ in range(517 if store == "sqlite" else 7):
        await fleet.next.chat(word(), id="books", headers={"x-loopfuse-thread": "main"}) if len(
            main.history
        ) > 20 else await main.step()
    await visit(page, fleet.proxies)
    await page.get_by_role("link", name="Enforcing would have stopped 1 today").click()
    await page.get_by_role("row").filter(has_text="would stop: steps").click()
    await expect(page.locator("#detail")).to_contain_text("Enforcing would have stopped it after 7 steps")
    await expect(button(page, "Stop")).to_be_hidden()
    if store == "sqlite":
        await expect(page.locator("#earlier")).to_contain_text("Only its last 500 calls are shown, from step 21.")
        await button(page, "Show earlier calls").click()
        await expect(page.locator("#timeline tbody tr")).to_have_count(520)
    sub_agent = (await fleet.tree(id))[1]
    await expect(row := page.locator("#threads tbody tr").nth(1)).to_contain_text(f"└ {sub_agent['id']}sub-agent")
    await expect(row).to_contain_text(f"${sub_agent['spent_usd']:.4f}")
    await row.click()
    await expect(page.locator("#timeline tbody tr")).to_have_count(2)


async def test_costs_say_how_much_rests_on_guessed_prices(start, page):
    proxy = await start()
    await proxy.chat(model="homemade")
    await visit(page, [proxy], "view=costs")
    await expect(page.locator("#cost-chart")).to_contain_text("of it rests on guessed prices")
    await expect(page.locator("#cost-table")).to_contain_text("Guessed price")
    await expect(page.locator("#cost-table tr.total")).to_contain_text("100.0%")


@on_both
async def test_costs_by_customer_their_csv_and_raising_a_cap(replicas, provider, page, clock):
    proxies, provider.brain = await replicas(POLICY), Say(tokens=1000)
    for at, customer in enumerate([TAG, "Müller/Söhne", TAG, *map(str, range(6))]):
        clock.time = min(at, 2) * 86400
        await proxies[at % len(proxies)].chat(**as_customer(customer))
    await visit(page, proxies, "view=costs")
    await page.locator("#period").get_by_label("By").select_option("customer")
    await expect(page.locator("#cost-table tbody tr").first).to_contain_text(f"{TAG}$0.0802")
    await expect(page.locator("#cost-table tr.total")).to_contain_text(f"${provider.bill / 1e9:.2f}")
    await expect(page.locator("#cost-chart .series-0")).to_have_count(2)
    await expect(page.locator("#cost-chart .series-rest").last).to_be_visible()
    await page.get_by_label("Period").select_option("Today")
    await expect(page.locator("#cost-table tbody tr")).to_have_count(8)
    async with page.expect_download() as download:
        await button(page, "Download CSV").click()
    rows = list(csv.DictReader((await (await download.value).path()).read_text("utf-8-sig").splitlines()))
    assert {row["customer"] for row in rows} == {TAG, *map(str, range(6))}

    await page.get_by_role("link", name="Budgets").click()
    await button(page, "Müller/Söhne").click()
    await expect(page.locator("#account-said")).to_contain_text("Müller/Söhne has spent $0.0401 of $0.50 this month.")
    await page.get_by_label("Its own cap").fill("0")
    await page.keyboard.press("Enter")
    await expect(page.locator("#budgets")).to_contain_text("Müller/Söhneown cap")
    assert (await proxies[-1].chat(**as_customer("Müller/Söhne"))).status == 400
    await page.locator("#account [name=of]").fill("..")
    await page.get_by_label("Its own cap").fill("0")
    await page.keyboard.press("Enter")
    await expect(page.locator("#account-said")).to_contain_text(".. has spent")
    assert (await proxies[-1].chat(**as_customer(".."))).status == 400
    assert await page.locator("main img").count() == 0


async def test_rows_stay_under_the_pointer(start, provider, page):
    proxy, provider.brain = await start(), STUCK
    for name in ("a", "b", "c"):
        await proxy.chat(word() * (4 - len(provider.seen)) * 20, id=name)
    await visit(page, [proxy])
    await page.get_by_role("link", name="a", exact=True).hover()
    provider.brain = Say("", STUCK.calls, tokens=5000)
    await proxy.chat(id="c")
    await expect(page.locator("#conversations tbody tr").last).to_contain_text("$0.20")
    assert await names(page) == ["a", "b", "c"]
    await page.mouse.move(0, 0)

    async def has_sorted():
        return await names(page) == ["c", "a", "b"]

    await until(has_sorted)


async def test_a_phone_has_spend_and_rates_keeps_its_place_and_shows_trouble(start, provider, page):
    proxy, provider.brain = await start(POLICY), STUCK
    await page.set_viewport_size(PHONE)
    await proxy.chat(headers={"x-loopfuse-max-usd": "0.0000001"})
    for at in range(22):
        await proxy.chat(id=f"a-rather-long-name-that-a-caller-gave-to-its-conversation-{at}", **as_customer("x" * 200))
    await visit(page, [proxy])
    await expect(page.get_by_text("today (UTC)")).to_be_in_viewport()
    await expect(page.get_by_role("columnheader", name="A minute")).to_be_visible()
    await (link := page.locator("#conversations tbody a").nth(18)).scroll_into_view_if_needed()
    place = await page.evaluate("scrollY")
    await link.click()
    await expect(page.locator("#timeline")).to_be_in_viewport()
    await button(page, "Close").click()
    await expect(link).to_be_focused()
    assert (await page.evaluate("scrollY"), place > 1000) == (place, True)
    await page.route("**/admin/**", lambda route: route.abort())
    await expect(page.get_by_role("alert")).to_contain_text("Can't reach the proxy. These figures are from")
    await expect(page.get_by_role("alert")).to_be_in_viewport()
    await page.unroute("**/admin/**")
    for view, shown in (("", "#conversations table"), ("costs", "#cost-table table"), ("budgets", "#budgets table")):
        await page.goto(f"{proxy.url}/dashboard#view={view}&by=customer")
        await expect(page.locator(shown)).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


async def test_the_viewer_token_gets_no_controls(start, page):
    proxy = await start()
    proxy.runtime.viewer_token = "viewer"
    await page.goto(f"{proxy.url}/dashboard#token=viewer&id={(await proxy.chat()).conversation}")
    await expect(page.locator("#timeline table")).to_be_visible()
    assert await page.get_by_role("button").all_inner_texts() == ["Close", "1"]
