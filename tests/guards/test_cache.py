"""A thread that keeps paying in full for its prompt is reported, with the part that changes."""

import pytest
from aiohttp import web

from tests.support.fleet import progress, word
from tests.support.provider import Provider
from tests.support.proxies import user

TOKENS = 36_000


class Caching(Provider):
    """Reports what the test says was read and written."""

    read = written = 0

    def tokens_in(self, body):
        return TOKENS

    def shaped(self, body, reply):
        usage = {"cache_read_input_tokens": self.read, "cache_creation_input_tokens": self.written}
        return body | {"usage": body["usage"] | usage | {"input_tokens": TOKENS - self.read - self.written}}


@pytest.fixture
async def provider(another_provider):
    return await another_provider(Caching)


async def run(proxy, provider, clock, changing, seconds=5):
    history = [user("Do the task.")]
    for _ in range(8):
        words = {part: word() if part == changing else "the same" for part in ("tools", "system prompt", "history")}
        tool = {"name": "read", "description": words["tools"], "input_schema": {"type": "object"}}
        request = {"model": "big", "max_tokens": 100, "system": words["system prompt"], "tools": [tool]}
        provider.brain, history[0] = progress(), user(f"Do the task: {words['history']}")
        answer = await proxy.send("POST", "/v1/messages", json=request | {"messages": history})
        (made,) = answer.json["content"]
        result = {"type": "tool_result", "tool_use_id": made["id"], "content": word()}
        history += [{"role": "assistant", "content": [made]}, user([result])]
        clock.time += seconds
    await proxy.idle()
    return [line.get("cache_lost") for line in proxy.logged() if line["event"] == "call"]


@pytest.mark.parametrize("part", ["tools", "system prompt", "history", "unknown"])
async def test_a_lost_cache_is_named_and_alerted_once(start, provider, another_provider, clock, part):
    hook, provider.written = await another_provider(), TOKENS - 10
    hook.brain = lambda seen: web.Response()
    proxy = await start({"alerts": [{"url": f"{hook.url}/hook", "events": ["cache_lost"]}]})
    assert await run(proxy, provider, clock, part) == [None] * 4 + [part] * 4
    assert await proxy.metric("findings_total", finding="cache_lost") == 4
    await proxy.runtime.observer.alerts.close()
    assert [(seen.body["event"], seen.body["part"]) for seen in hook.seen] == [("cache_lost", part)]


@pytest.mark.parametrize(
    ("read", "written", "seconds"),
    [(35_000, 900, 5), (0, 35_000, 400), (0, 0, 5)],
    ids=["it is read", "it has expired", "none was asked for"],
)
async def test_no_cache_is_lost(start, provider, clock, read, written, seconds):
    provider.read, provider.written = read, written
    assert await run(await start(), provider, clock, "history", seconds) == [None] * 8
