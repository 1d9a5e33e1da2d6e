"""What a request lets the provider add to its bill is held, and little more. Prices are as in test_bills.py."""

import pytest
from aiohttp import web

from tests.support.provider import Provider
from tests.support.proxies import user

ASTRA, SONNET, OPUS = "gpt-6.3-astra", "claude-sonnet-5-5", "claude-opus-5-5"
LIMIT = 256  # the proxy lowers no limit below this, so a call either fits or is refused
CHAT = {"model": ASTRA, "messages": [user("Hi")], "max_tokens": LIMIT}
RESPONSES = {"model": ASTRA, "input": "Hi", "max_output_tokens": LIMIT}
MESSAGES = {"model": SONNET, "messages": [user("Hi")], "max_tokens": LIMIT}
ADVISOR = {"type": "advisor_20260301", "name": "advisor", "model": OPUS}
SEARCH = {"type": "web_search_20260209", "name": "web_search"}


class Uncounting(Provider):
    """Without a route for counting tokens, the proxy's own allowances apply."""

    async def handle(self, request):
        return web.Response(status=404) if request.path.endswith("_tokens") else await super().handle(request)


@pytest.fixture
async def provider(another_provider):
    return await another_provider(Uncounting)


def showing(part):
    return {"input": [{"role": "user", "content": [part]}]}


# The dialect, the path, the request, and the largest bill in millionths of a dollar, but for a few prompt tokens.
WORST_CASES = {
    "a listed tier": ("openai", "chat/completions", CHAT | {"service_tier": "priority"}, LIMIT * 80),
    "an unlisted tier": ("openai", "responses", RESPONSES | {"service_tier": "ultrafast"}, LIMIT * 240),
    "fast mode": ("anthropic", "messages", MESSAGES | {"model": OPUS, "speed": "fast"}, LIMIT * 44),
    "a region": ("anthropic", "messages", MESSAGES | {"inference_geo": "us"}, LIMIT * 11),
    "a workspace's own region": ("anthropic", "messages", MESSAGES, LIMIT * 11),
    "max_uses": ("anthropic", "messages", MESSAGES | {"tools": [SEARCH | {"max_uses": 8}]}, 8 * 10_000 + LIMIT * 11),
    "max_tool_calls, shared by two tools": (
        "openai", "responses",
        RESPONSES | {"tools": [{"type": "web_search"}, {"type": "file_search"}], "max_tool_calls": 30},
        30 * 10_000 + LIMIT * 40,
    ),
    "file searches": (
        "openai", "responses", RESPONSES | {"tools": [{"type": "file_search"}], "max_tool_calls": 80},
        80 * 2500 + LIMIT * 40,
    ),
    "drawn images": (
        "openai", "responses", RESPONSES | {"tools": [{"type": "image_generation"}], "max_tool_calls": 2},
        2 * 6240 * 40 + LIMIT * 40,
    ),
    "a search model": ("openai", "chat/completions", CHAT | {"model": "gpt-5-search-api"}, 25_000 + LIMIT * 10),
    # The first advice is read three times: by the model, the advisor, and the model again. The second is read once.
    "an advisor": (
        "anthropic", "messages", MESSAGES | {"tools": [ADVISOR | {"max_uses": 2, "max_tokens": 10_000}]},
        2 * 10_000 * 22 + 10_000 * (3 * 2.75 + 5.5) + LIMIT * 11,
    ),
    "a fallback, which reads what the declined attempt wrote": (
        "anthropic", "messages", MESSAGES | {"fallbacks": [{"model": OPUS}]}, LIMIT * (11 + 5.5 + 22),
    ),
    "a fallback with its own limit and speed": (
        "anthropic", "messages", MESSAGES | {"fallbacks": [{"model": OPUS, "max_tokens": 8000, "speed": "fast"}]},
        LIMIT * (11 + 11) + 8000 * 44,
    ),
    "the default fallback": (
        "anthropic", "messages", MESSAGES | {"fallbacks": "default"}, LIMIT * (11 + 6.875 + 27.5),
    ),
    "the dearest of OpenRouter's models": (
        "openrouter", "chat/completions",
        CHAT | {"model": "anthropic/claude-sonnet-5.5", "models": ["anthropic/claude-opus-5.5"]}, LIMIT * 20,
    ),
    "twenty minutes of audio by its id": (
        "openai", "responses", RESPONSES | {"model": "gpt-audio"} | showing({"type": "input_audio", "file_id": "f"}),
        20 * 60 * 40 * 32 + LIMIT * 64,
    ),
    "the largest image": (
        "openai", "responses", RESPONSES | showing({"type": "input_image", "file_id": "f"}), 36_000 * 10 + LIMIT * 40,
    ),
}  # fmt: skip


async def send(proxy, path, body, microusd):
    return await proxy.send("POST", f"/v1/{path}", headers={"x-loopfuse-max-usd": f"{microusd / 1e6:.6f}"}, json=body)


@pytest.mark.parametrize(("dialect", "path", "body", "worst"), WORST_CASES.values(), ids=list(WORST_CASES))
async def test_a_call_needs_room_for_its_largest_bill(dialect, path, body, worst, start, provider):
    proxy = await start({"upstreams": {"only": {"dialect": dialect}}})
    assert (await send(proxy, path, body, worst)).code == "request_too_costly"
    assert not provider.seen
    assert (await send(proxy, path, body, worst * 1.25)).status == 200
    assert provider.seen[0].limit == LIMIT


@pytest.mark.parametrize(
    ("path", "body", "cents"),
    [
        ("messages", MESSAGES | {"inference_geo": "global"}, 0.29),
        ("messages", MESSAGES | {"tools": [SEARCH]}, 1),
        ("messages", MESSAGES | {"tools": [ADVISOR]}, 25),
        ("responses", RESPONSES | {"tools": [{"type": "image_generation"}, {"type": "web_search"}]}, 5),
        ("responses", RESPONSES | {"tools": [{"type": "function", "name": "f"}], "max_tool_calls": 500}, 5),
    ],
)
async def test_what_has_no_bound_or_no_fee_leaves_a_small_cap_usable(path, body, cents, start):
    assert (await send(await start(), path, body, cents * 10_000)).status == 200


SIDE_MODELS = [
    ("messages", lambda model: MESSAGES | {"tools": [ADVISOR | {"model": model}]}),
    ("messages", lambda model: MESSAGES | {"fallbacks": [{"model": model}]}),
    ("chat/completions", lambda model: CHAT | {"models": [model]}),
    ("responses", lambda model: RESPONSES | {"tools": [{"type": "image_generation", "model": model}]}),
]


@pytest.mark.parametrize(("path", "naming"), SIDE_MODELS)
async def test_an_agents_models_bind_side_models(path, naming, start, provider):
    proxy = await start({"agents": {"coder": {"models": [SONNET, ASTRA]}}})
    refused = await proxy.send("POST", f"/agents/coder/v1/{path}", json=naming(OPUS))
    assert (refused.code, provider.seen) == ("model_not_allowed", [])
    assert OPUS in refused.json["error"]["message"]
    assert (await proxy.send("POST", f"/agents/coder/v1/{path}", json=naming(SONNET))).status == 200


@pytest.mark.parametrize(("path", "naming"), SIDE_MODELS)
async def test_refusing_unknown_models_binds_side_models(path, naming, start):
    proxy = await start("unknown_models: refuse")
    assert (await proxy.send("POST", f"/v1/{path}", json=naming("claude-opus-5-6"))).code == "unpriced_model"
    assert (await proxy.send("POST", f"/v1/{path}", json=naming(OPUS))).status == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"fallbacks": [{"model": OPUS}] * 17},
        {"fallbacks": [{"model": 7, "max_tokens": -1, "speed": []}, None]},
        {"fallbacks": [{"model": "m" * 100_000, "max_tokens": 9e9}]},
        {"tools": [ADVISOR | {"max_uses": 9e9, "max_tokens": 9e9}] * 16},
        {"tools": [SEARCH | {"max_uses": 9e9}, {"type": 3}], "speed": "x" * 100_000, "inference_geo": 5},
        {"models": list(range(1000))},
    ],
)
async def test_absurd_bounds_are_refused_or_passed_on(fields, start):
    reply = await (await start()).send("POST", "/v1/messages", json=MESSAGES | fields)
    assert reply.code in (None, "invalid_type", "request_too_costly")
