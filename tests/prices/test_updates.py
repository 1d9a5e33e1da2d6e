"""`price_updates`, against a server on loopback."""

import json

import pytest
from aiohttp import web
from genai_prices.data_snapshot import get_snapshot

from proxy.policy.document import PolicyError
from proxy.policy.load import parse_policy
from proxy.server import price_updates
from proxy.server.reload import Reloader
from tests.support.provider import Say, hang
from tests.support.proxies import policy_text, until

DAY, HOUR = 86400, 3600
LUNA = "gpt-6-luna"  # bundled at $0.50 a million output tokens


def model(name, **prices):
    return {"id": name, "match": {"equals": name}, "prices": prices}


def data(*models):
    vendor = {"id": "openai", "name": "OpenAI", "api_pattern": "", "model_match": {"starts_with": "gpt-"}}
    return {"units": {}, "providers": [vendor | {"models": list(models)}]}


def luna_at(usd):
    return data(model(LUNA, input_mtok=0.1, output_mtok=usd))


def serving(body, status=200, **headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return lambda seen: web.Response(body=content, status=status, headers=headers)


@pytest.fixture
async def site(another_provider):
    site = await another_provider()
    site.brain, site.policy = serving(luna_at(2)), {"price_updates": f"{site.url}/prices?token=hush"}
    return site


def notes(proxy):
    return [line["message"] for line in proxy.logged() if "prices" in line.get("message", "")]


async def after_download(proxy, count):
    await proxy.runtime.prices.poll()
    await until(lambda: len(notes(proxy)) == count)
    return notes(proxy)[-1]


async def output_price(proxy, provider, name=LUNA):
    """USD a million tokens, from what a reply of 100,000 was charged."""
    provider.brain, before = Say(tokens=100_000), await proxy.spent()
    assert (await proxy.chat(model=name, max_tokens=100_000)).status == 200
    return round((await proxy.spent() - before) / 1e8, 2)


async def test_nothing_is_downloaded_by_default(start):
    assert (await start()).runtime.settings.price_url == ""


async def test_prices_are_refreshed_daily_while_serving(start, provider, site, clock):
    proxy = await start(site.policy)
    assert await after_download(proxy, 1) == "updated the prices"
    assert await output_price(proxy, provider) == 2

    site.brain = serving(luna_at(3)["providers"])  # the earlier format, a bare list
    clock.time += DAY - 1
    await proxy.runtime.prices.poll()
    assert (await output_price(proxy, provider), len(site.seen)) == (2, 1)
    clock.time += 1
    await until(lambda: len(notes(proxy)) == 2)
    assert (await output_price(proxy, provider), len(site.seen)) == (3, 2)


async def test_new_models_are_added_and_missing_ones_keep_their_price(start, provider, site):
    site.brain = serving(data(model("gpt-7-luna", input_mtok=1, output_mtok=4)))
    proxy = await start(site.policy | {"models": {"gpt-6.3-astra": {"price": {"input": 1, "output": 1}}}})
    await after_download(proxy, 1)
    names = "gpt-7-luna", "gpt-8-luna", LUNA, "gpt-6.3-astra"
    assert [await output_price(proxy, provider, name) for name in names] == [4, 4, 0.5, 1]


BAD_DOWNLOADS = {
    "garbage": serving(b"<html>\xff"),
    "no body": serving(b""),
    "no providers": serving([]),
    "no models": serving(data()),
    "cut short": serving(json.dumps(luna_at(9)).encode()[:-9]),
    "nested without end": serving(b"[" * 100_000),
    "an error": serving(luna_at(9), 503),
    "a redirect": serving(luna_at(9), 302, Location="/v1/elsewhere"),
    "huge": lambda seen: web.Response(body=json.dumps(luna_at(9)).encode() + b" " * price_updates.MOST_BYTES),
    "another layout": serving({"vendors": luna_at(9)["providers"]}),
    "a renamed rate": serving(data(model(LUNA, input_mtok=0.1, completion_mtok=9))),
    "everything free": serving(data(model(LUNA, input_mtok=0, output_mtok=0))),
    "a negative price": serving(luna_at(-9)),
    "an endless price": serving(luna_at(float("inf"))),
    "no prices in a list": serving(data(model(LUNA) | {"prices": []})),
    "a broken pattern": serving(data(model(LUNA, input_mtok=1, output_mtok=9) | {"match": {"regex": "("}})),
    "no answer": hang,
    "a dropped connection": lambda seen: seen.request.transport.close() or web.Response(),
}


@pytest.mark.parametrize("bad", BAD_DOWNLOADS.values(), ids=list(BAD_DOWNLOADS))
async def test_a_bad_download_changes_nothing_and_is_tried_again(bad, start, provider, site, clock, monkeypatch):
    proxy = await start(site.policy)
    await after_download(proxy, 1)
    with monkeypatch.context() as patch:
        patch.setattr(price_updates, "DOWNLOAD_SECONDS", 0.1 if bad is hang else 60)
        site.brain, clock.time = bad, DAY
        note = await after_download(proxy, 2)
    assert note.startswith("prices stay as they are") and "hush" not in note
    assert await output_price(proxy, provider) == 2

    site.brain, clock.time = serving(luna_at(3)), DAY + HOUR
    await after_download(proxy, 3)
    assert await output_price(proxy, provider) == 3


async def test_a_reload_turns_updates_on_keeps_them_and_turns_them_off(start, provider, site):
    proxy = await start()

    async def reload(policy):
        proxy.source.path.write_text(policy_text(policy))
        await Reloader(proxy.runtime, proxy.source, b"").reload()

    assert await output_price(proxy, provider) == 0.5
    await reload(site.policy)
    await after_download(proxy, 1)
    await reload(site.policy | {"drain_timeout": 1})
    assert (await output_price(proxy, provider), len(site.seen)) == (2, 1)
    await reload({"price_updates": False})
    assert await output_price(proxy, provider) == 0.5


async def test_a_slow_download_delays_neither_calls_nor_shutdown(start, provider, site):
    site.brain = hang
    proxy = await start(site.policy)
    await until(lambda: site.open)
    assert await output_price(proxy, provider) == 0.5
    await proxy.runtime.prices.close()
    await until(lambda: not site.open, seconds=5)


async def test_the_whole_of_the_published_data_is_taken(start, provider, site):
    def fields(value):
        return {key.rstrip("_"): each for key, each in vars(value).items() if each is not None and key[0] != "_"}

    text = json.dumps(get_snapshot().providers, default=lambda x: fields(x) if hasattr(x, "__dict__") else str(x))
    vendors = json.loads(text)
    openai = next(vendor for vendor in vendors if vendor["id"] == "openai")
    luna = next(each for each in openai["models"] if each["id"] == LUNA)
    luna["prices"] = {"input_mtok": 0.1, "output_mtok": 7}
    site.brain = serving({"units": {}, "providers": vendors})
    proxy = await start(site.policy)
    assert await after_download(proxy, 1) == "updated the prices"
    assert [await output_price(proxy, provider, name) for name in (LUNA, "gpt-6.3-astra")] == [7, 40]


@pytest.mark.parametrize(("text", "value"), [("true", True), ("off", False), ("https://a.example/p", None)])
def test_the_key_takes_a_switch_or_a_url(text, value):
    assert parse_policy(f"price_updates: {text}".encode()).price_updates == (text if value is None else value)


@pytest.mark.parametrize("text", ["daily", "file:///prices.json", "'http://[x'", "http://a:b/", "{url: x}"])
def test_anything_else_is_explained(text):
    with pytest.raises(PolicyError, match="price_updates: expected true, false, or a URL"):
        parse_policy(f"price_updates: {text}".encode())
