"""The dashboard reports only what happened."""

from playwright.async_api import expect

from tests.admin.test_browser import PHONE, button, on_both, page, stop_while_away, visit
from tests.asking.test_waiting import DEAR, FOR_ONE_CALL, asking, send, waiting
from tests.support.customers import POLICY, as_customer
from tests.support.fleet import STUCK, Fleet, word
from tests.support.provider import Say, error

__all__ = ["page"]


async def block(proxy, provider, customer):
    provider.brain = Say(tokens=10**6)
    while (answer := await proxy.chat(word(), **as_customer(customer))).status == 200:
        pass
    provider.brain = Say()
    return answer.conversation


async def changes(proxy):
    return [entry["action"] for entry in (await proxy.admin("audit"))["entries"] if entry["action"] != "policy"]


def badges(page, name):
    return page.locator("#conversations tr").filter(has=page.get_by_role("link", name=name)).locator(".badge")


@on_both
async def test_every_blocked_customer_is_listed_and_a_slip_changes_nothing(start, provider, page):
    proxy = await start(POLICY)
    for customer in ("acme", *[f"shop-{number}" for number in range(26)]):
        await block(proxy, provider, customer)
    await proxy.chat(**as_customer("acme-west"))
    await visit(page, [proxy], "view=budgets")
    said, name = page.locator("#account-said"), page.locator("#account [name=of]")
    await expect(page.locator("#budgets th").first).to_have_text("28 accounts · 27 blocked")
    await page.get_by_label("Find accounts").fill("ACM")
    await expect(page.locator("#budgets td button")).to_have_text(["acme", "acme-west"])
    await name.fill("acme")
    await button(page, "Look up").click()
    await expect(said).to_contain_text("It is blocked")
    await expect(said).to_have_class("why bad")

    await page.get_by_label("Its own cap").fill("5")
    for typed, words in (("Acme", "Did you mean “acme”?"), ("", "Write the customer's name.")):
        await name.fill(typed)
        await button(page, "Set cap").click()
        await expect(said).to_contain_text(words)
    assert await changes(proxy) == []
    await name.fill("acme ")
    await button(page, "Set cap").dblclick()
    await expect(said).to_contain_text("of $5.00 this month. It has a cap of its own.")
    await expect(said).to_have_class("why plain")
    assert (await proxy.chat(**as_customer("acme"))).status == 200


async def test_a_queued_stop_outlasts_a_change_of_token(start, provider, page):
    proxy = await stop_while_away(start, provider, page)
    await button(page, "Pause default").click()
    await expect(page.get_by_role("alert")).to_contain_text("Not yet done: stop one, pause default.")
    proxy.runtime.admin_token = "new"
    await page.unroute("**/admin/**")
    await expect(page.get_by_role("alert")).to_contain_text("stop one, pause default. Enter the token here")
    await page.get_by_label("Admin token").fill("new")
    await page.keyboard.press("Enter")
    await expect(button(page, "Resume default")).to_be_visible()
    await expect(page.locator("#detail")).to_contain_text("An operator stopped this run.")


async def test_money_goes_to_the_budget_that_is_in_the_way(start, provider, page):
    proxy = await start(POLICY)
    id = await block(proxy, provider, "acme")
    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.message))
    await visit(page, [proxy], f"id={id}")
    await expect(page.locator("#detail")).to_contain_text("A budget that it shares, free-plan (acme), has too little")
    await page.get_by_label("Dollars to add").fill("10")
    await button(page, "Resume").click()
    await expect(page.locator("#detail-head .badge")).to_have_text("running")
    await expect(page.locator("#detail-head")).to_contain_text("of $25.00")
    assert asked == ["Raise the shared budget free-plan (acme) from $0.50 to $10.50, until 2027-01-01 00:00 UTC?"]
    assert (await proxy.chat(**as_customer("acme"))).status == 200


async def test_a_pause_in_shadow_mode_promises_nothing(start, page):
    proxy, asked = await start("mode: shadow"), []
    page.on("dialog", lambda dialog: asked.append(dialog.message))
    await visit(page, [proxy])
    await button(page, "Pause default").click()
    await expect(button(page, "Resume default (shadow mode: its calls go on)")).to_be_visible()
    assert ("its calls will go on" in asked[0], (await proxy.chat()).status) == (True, 200)


@on_both
async def test_a_run_keeps_the_way_it_ended(start, provider, page):
    proxy = await start()
    fleet = Fleet([proxy], provider)
    await proxy.chat(id="done")
    await fleet.agent("Wait.", id="looped").run(STUCK)
    await fleet.agent("Read.", id="slow").step()
    fast = await fleet.agent("Write.", id="fast").step(Say("", STUCK.calls, tokens=50_000))
    broken = fleet.agent("Try.", id="broken")
    provider.script.extend([error(500)] * 50)
    assert (await broken.step()).status >= 500
    await proxy.admin(f"conversations/{fast.conversation}/stop", {})
    await visit(page, [proxy])
    await expect(page.locator("#conversations tbody a").first).to_have_text("slow")
    await expect(page.get_by_role("row").filter(has_text="fast").locator("td").last).to_have_text("–")
    broken_row = page.get_by_role("row").filter(has_text="broken")
    await expect(broken_row.locator("td").nth(1)).to_have_text("last call failedjust now")

    await button(page, "Pause default").click()
    for name, badge in (("slow", "paused"), ("done", "finished"), ("looped", "stopped: loop")):
        await expect(badges(page, name)).to_have_text(badge)
    await page.get_by_role("link", name="looped").click()
    await button(page, "Stop").click()
    await expect(badges(page, "looped")).to_have_text(["stopped: loop", "then stopped: operator"])
    await page.get_by_label("Status").select_option("looping")
    await expect(page.locator("#conversations tbody a")).to_have_text(["looped"])


async def test_after_a_resume_the_tree_agrees_with_the_header(start, provider, page):
    proxy = await start("conversation: {max_usd: 0.03}")
    provider.brain = Say("", STUCK.calls, tokens=10**6)
    for thread in ("main", "helper", "main"):
        answer = await proxy.chat(word(), id="team", headers={"x-loopfuse-thread": thread})
    await visit(page, [proxy], f"id={answer.conversation}")
    await expect(page.locator("#threads .badge")).to_have_text(["stopped: budget"] * 2)
    await page.get_by_label("Dollars to add").fill("1")
    await button(page, "Resume").click()
    await expect(page.locator("#detail-head .badge")).to_have_text("running")
    await expect(page.locator("#threads .badge")).to_have_text(["not finished", "was stopped: budget"])


async def test_questions_are_at_the_top_and_keep_what_is_typed(start, provider, page, clock):
    proxy = await start(asking(conversation={"max_usd": 0.02}))
    calls = []
    for name in ("first", "second", "third"):
        clock.time += 1
        calls.append(send(proxy, name))
        await waiting(proxy, len(calls))
    await page.set_viewport_size(PHONE)
    await visit(page, [proxy], "view=costs")
    questions = page.locator("#questions form")
    await expect(page).to_have_title("(3) loopfuse")
    await expect(questions.first.get_by_role("button", name="Let it go on")).to_be_in_viewport()
    await questions.last.get_by_label("Give it").fill("1")
    await questions.first.get_by_role("button", name="Stop it").dblclick(delay=150)
    await expect(questions.locator("a")).to_have_text(["second", "third"])
    await questions.last.get_by_role("button", name="Let it go on").click()
    assert [(await calls[0]).code, (await calls[2]).status, calls[1].done()] == ["budget_exceeded", 200, False]
    await expect(questions).to_have_count(1)
    await button(page, "Stop it").click()
    assert (await calls[1]).code == "budget_exceeded"
    await expect(page.locator("#waiting")).to_be_hidden()


async def test_a_budget_asks_once_and_raising_it_lets_all_go_on(start, provider, page):
    proxy = await start(asking(budgets=[{"name": "team", "scope": "all", "window": "day", "max_usd": FOR_ONE_CALL}]))
    provider.brain = DEAR
    await send(proxy)
    calls = [send(proxy, name) for name in ("a", "b", "c")]
    await waiting(proxy, 3)
    await visit(page, [proxy])
    await expect(page.locator("#questions form")).to_contain_text(["and 2 more"])
    await page.get_by_label("Raise that budget by").fill("2")
    await page.keyboard.press("Enter")
    assert [(await call).status for call in calls] == [200] * 3
    assert (await proxy.admin("budgets/team"))["max_usd"] == 2 + FOR_ONE_CALL


async def test_guessed_prices_and_an_outages_estimates_are_named(start, provider, page):
    proxy = await start("budgets: [{name: team, scope: all, window: day, max_usd: 100}]")
    id = (await proxy.chat(model="homemade")).conversation
    provider.brain = error(504)
    for _ in range(3):
        await proxy.chat(word(), max_tokens=100)
    in_outages = (await proxy.admin("budgets/team"))["outage_usd"]
    await visit(page, [proxy], f"id={id}")
    await expect(page.locator("#spend")).to_contain_text("of it rests on guessed prices")
    await expect(page.locator("#detail-head")).to_contain_text("rests on a guessed price")
    words = f"${in_outages:.4f} of it is estimates for calls that failed in an outage"
    await expect(page.locator("#budget-bars")).to_contain_text(words)
    await page.get_by_role("link", name="Budgets").click()
    await expect(page.locator("#budgets")).to_contain_text(words)


async def test_stop_is_not_offered_for_the_conversation_that_was_left_in_an_outage(start, page):
    proxy = await start()
    first = await proxy.chat(id="job-22")
    await proxy.chat(id="job-23")
    await visit(page, [proxy], f"id={first.conversation}")
    await expect(page.locator("#stop")).to_be_visible()
    await page.route("**/admin/**", lambda route: route.abort())
    await page.get_by_role("link", name="job-23").click()
    await expect(page.locator("#stop")).to_be_hidden()
