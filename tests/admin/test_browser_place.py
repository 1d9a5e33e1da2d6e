"""The dashboard keeps the user's place, and finds what they look for."""

import asyncio

from playwright.async_api import expect

from tests.admin.test_browser import PHONE, button, names, page, visit
from tests.support.customers import POLICY, as_customer
from tests.support.fleet import STUCK, Fleet, word
from tests.support.provider import Say

__all__ = ["page"]


async def refresh(page):
    await page.evaluate("dispatchEvent(new Event('refresh'))")


async def test_a_timeline_follows_only_from_its_end_and_a_chosen_step_is_on_screen(start, provider, page):
    proxy = await start("capture: calls.jsonl")
    agent = Fleet([proxy], provider).agent("Read.")
    await visit(page, [proxy], f"id={(await agent.run(most=30))[0].conversation}")
    timeline, rows = page.locator("#timeline"), page.locator("#timeline tbody tr")
    await expect(rows).to_have_count(30)
    for scrolled_to, count, step in ((100, 31, 30), (10**6, 32, 32)):
        await timeline.evaluate("(box, top) => box.scrollTop = top", scrolled_to)
        await agent.step()
        await refresh(page)
        await expect(rows).to_have_count(count)
        await expect(page.locator("#step h3")).to_contain_text(f"Step {step} ")
        end = await timeline.evaluate("box => box.scrollHeight - box.clientHeight")
        assert await timeline.evaluate("box => box.scrollTop") == min(scrolled_to, end)
    await rows.nth(25).click()
    await expect(page.locator("#step")).to_be_in_viewport(ratio=0.99)
    await expect(rows.nth(25)).to_be_in_viewport()


async def test_a_new_spender_is_listed_beside_an_open_conversation_and_under_the_pointer(start, provider, page):
    proxy = await start(POLICY)
    for number in range(26):
        await proxy.chat(id=f"job-{number}")
    await visit(page, [proxy])
    await page.locator("#conversations tbody a").first.click()
    before = await names(page)
    provider.brain = Say("", STUCK.calls, tokens=100_000)
    await proxy.chat(id="dear")
    await expect(page.locator("#conversations tbody a")).to_have_text([*before, "dear"])
    await page.mouse.move(0, 0)
    await expect(page.locator("#conversations tbody a").first).to_have_text("dear")
    await expect(page.locator("#detail")).to_be_visible()


async def test_after_back_fields_and_figures_agree_and_the_download_is_of_them(start, page):
    proxy = await start(POLICY)
    await proxy.chat(**as_customer("Müller"))
    await visit(page, [proxy], "view=costs&period=this&by=customer")
    period, table = page.get_by_label("Period"), page.locator("#cost-table")
    await expect(table).to_contain_text("Müller")
    may_answer = asyncio.Event()

    async def slowly(route):
        await may_answer.wait()
        await route.continue_()

    await page.route("**/admin/**", slowly)
    await period.focus()
    await period.select_option("Last month")
    await expect(table).to_have_text("Loading…")
    await expect(button(page, "Download CSV")).to_be_disabled()
    may_answer.set()
    await expect(table).to_have_text("No calls from 2026-11-01 to 2026-11-30.")
    await page.go_back()
    await expect(table).to_contain_text("Müller")
    await expect(period).to_have_value("this")
    await expect(period).to_be_focused()

    async with page.expect_download() as started:
        await button(page, "Download CSV").click()
    download = await started.value
    for_scripts = await proxy.send("GET", "/admin/report?month=this&by=customer&format=csv", proxy.runtime.admin_token)
    assert download.suggested_filename == "loopfuse-costs-by-customer-2026-12-01-to-2026-12-31.csv"
    assert (await download.path()).read_bytes() == b"\xef\xbb\xbf" + for_scripts.raw
    assert for_scripts.raw.startswith(b"customer,calls,")

    await proxy.chat(**as_customer("newcomer"))
    await expect(page.locator("#costs-age")).to_contain_text("As of")
    await button(page, "Refresh").click()
    await expect(table).to_contain_text("newcomer")


async def test_a_large_tree_has_its_count_its_dearest_and_whole_names(start, provider, page):
    proxy = await start(POLICY)
    id = (await proxy.chat(id="team")).conversation
    threads = [f"a-worker-with-a-long-name-that-differs-only-at-its-end-{number}" for number in range(15)]
    for number, thread in enumerate(threads):
        provider.brain = Say(tokens=1000 * (number + 1))
        await proxy.chat(word(), id="team", headers={"x-loopfuse-thread": thread})
    await page.set_viewport_size(PHONE)
    await visit(page, [proxy], f"id={id}")
    tree = page.locator("#threads")
    await expect(tree.locator("th").first).to_have_text("16 threads")
    await expect(tree.locator("td button")).to_have_text(["main", *[f"└ {name}" for name in threads[4:]]])
    await expect(tree.locator("td").nth(5)).to_have_text(f"${provider.bill / 1e9:.2f}")
    await button(page, "Show all 16").click()
    await expect(tree.locator("tbody tr")).to_have_count(16)
    for whole in (tree, tree.locator("td button").last):
        assert await whole.evaluate("box => box.scrollWidth <= box.clientWidth && box.scrollHeight <= box.clientHeight")


async def test_a_years_chart_fits_a_phone(start, provider, page):
    proxy, provider.brain = await start(), Say(tokens=10_000)
    await proxy.chat()
    await page.set_viewport_size(PHONE)
    await visit(page, [proxy], "view=costs&period=dates&from=2026-01-01&to=2026-12-31")
    bar = page.locator("#cost-chart .series-0")
    await expect(bar.locator("..")).to_have_attribute("title", "2026-12-24 to 2026-12-30: $0.40\ndefault: $0.40")
    assert (await bar.bounding_box())["width"] >= 4


async def test_an_address_opens_only_the_conversation_that_it_names(start, page, clock):
    proxy = await start()
    for name in ("job-1", "job-10", "job-390"):
        clock.time += 120
        await proxy.chat(id=name)
    await visit(page, [proxy], "id=job-39")
    await expect(page.get_by_label("Search", exact=True)).to_have_value("job-39")
    await expect(page.locator("#detail")).to_be_hidden()
    await visit(page, [proxy], "q=JOB-1&id=job-1")
    await expect(page.locator("#detail h2")).to_have_text("job-1")
    await expect(page.locator("#conversations tbody a")).to_have_text(["job-1", "job-10"])
    await expect(page.locator("#conversations time")).to_have_text(["4 min ago", "2 min ago"])


async def test_each_tab_leads_back_to_its_filters_and_the_present_one_clears_them(start, page):
    proxy = await start(POLICY)
    for name in ("report", "chat"):
        await proxy.chat(id=name)
    await visit(page, [proxy], "q=report")
    listed = page.locator("#conversations tbody a")
    period = page.get_by_label("Period")

    async def choose(name):
        tab = page.locator("nav").get_by_role("link", name=name)
        await tab.click()
        await expect(tab).to_have_attribute("aria-current", "page")

    await expect(listed).to_have_text(["report"])
    await choose("Costs")
    await period.select_option(label="Last month")
    await choose("Conversations")
    assert page.url.endswith("#q=report")
    await choose("Costs")
    await expect(period.locator("option:checked")).to_have_text("Last month")
    await choose("Conversations")
    await choose("Conversations")
    await expect(listed).to_have_count(2)
