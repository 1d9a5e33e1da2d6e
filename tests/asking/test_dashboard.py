"""Answering a question in a real browser."""

from playwright.async_api import expect

from tests.admin.test_browser import PHONE, button, page, visit  # noqa: F401
from tests.asking.test_waiting import asking, send, waiting


async def test_the_link_shows_the_question_and_either_answer_works(start, page):  # noqa: F811
    proxy = await start(asking(conversation={"max_usd": 0.02}))
    detail = page.locator("#detail")
    call = send(proxy)
    [row] = await waiting(proxy)
    await visit(page, [proxy], f"id={row['id']}")
    await expect(page.locator("#conversations .badge")).to_have_text("waiting: budget")
    await expect(detail).to_contain_text("can cover only a reply that may be cut short")
    await page.get_by_label("Dollars to add").fill("1")
    await button(page, "Resume").click()
    assert (await call).status == 200

    call = send(proxy, "another")
    await waiting(proxy)
    await page.get_by_role("row").filter(has_text="another").click()
    await expect(detail.locator("h2")).to_have_text("another")
    await button(page, "Stop").click()
    assert (await call).code == "budget_exceeded"


async def test_long_statuses_fit_a_small_phone(start, page):  # noqa: F811
    proxy = await start(asking())
    await proxy.admin(f"conversations/{(await proxy.chat(id='done')).conversation}/stop", {})
    call = send(proxy, "a-rather-long-name-that-a-caller-gave", headers={"x-loopfuse-max-usd": "0.0000001"})
    await waiting(proxy)
    await page.set_viewport_size(PHONE | {"width": 320})
    await visit(page, [proxy])
    await expect(page.locator("#conversations .badge")).to_have_count(3)
    table = await page.locator("#conversations table").bounding_box()
    assert table["x"] + table["width"] <= 320
    call.cancel()
