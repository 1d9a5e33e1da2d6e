import pytest
from playwright.async_api import async_playwright, expect

from tests.support.histories import native, play
from tests.support.provider import call
from tests.support.proxies import TOKEN
from tests.support.redis_server import needs

TAG = "<img src=x onload=alert(1)>"


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=needs("chromium", "chromium-browser"))
        opened, errors = await browser.new_page(), []
        opened.on("pageerror", lambda error: errors.append(error))
        opened.on("console", lambda message: errors.append(message.text) if "Security Policy" in message.text else None)
        yield opened
        await browser.close()
    assert not errors


async def test_find_a_loop_read_why_stop_it_and_resume_it(start, provider, page):
    proxy = await start("capture: calls.jsonl")
    await proxy.chat("A healthy task")
    provider.brain = call(TAG, job="42")
    history = (await play(proxy, native, lambda step: f"{TAG} pending", 5))[-1].history
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    await page.goto(f"{proxy.url}/dashboard#token={TOKEN}")
    await page.get_by_role("row").filter(has_text="looping").click()
    detail = page.locator("#detail")
    await expect(detail).to_contain_text("Flagged as looping: it made the same call and got the same result.")
    await expect(detail.locator("tr.repeating")).to_have_count(4)
    await expect(detail.locator("code").first).to_have_text(TAG)
    await expect(detail.locator("dd").first).to_have_text(f"{TAG} pending")
    assert await detail.locator("img").count() == 0
    await page.keyboard.press("ArrowUp")
    await expect(page.locator("#step h3")).to_contain_text("Step 4")

    await page.get_by_role("button", name="Stop", exact=True).click()
    await expect(detail).to_contain_text("An operator stopped this run.")
    assert (await proxy.chat(history)).code == "stopped_by_operator"
    await page.get_by_label("Dollars to add").fill("5")
    await page.keyboard.press("Enter")
    await expect(detail).to_contain_text("of $30.00")
    assert (await proxy.chat(history)).status == 200
    assert all(url.startswith(proxy.url) for url in requests)
    assert TOKEN not in page.url


async def test_signing_in_empty_and_error_states_on_a_phone(start, page):
    proxy = await start()
    await page.set_viewport_size({"width": 360, "height": 740})
    await page.goto(f"{proxy.url}/dashboard")
    for token, shown in (("wrong", "not this proxy's admin token"), (TOKEN, "Nothing here yet")):
        await page.get_by_label("Admin token").fill(token)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(shown)).to_be_visible()
    await proxy.chat(headers={"x-loopfuse-max-usd": "0.0000001"})
    await proxy.chat(id="a-rather-long-name-that-a-caller-gave-to-its-conversation")
    await page.get_by_role("link", name="a-rather-long").click()
    await expect(page.locator("#timeline")).to_be_visible()
    assert await page.evaluate("() => document.documentElement.scrollWidth") <= 360
    await page.route("**/admin/**", lambda route: route.abort())
    await expect(page.get_by_role("alert")).to_contain_text("Can't reach the proxy")
