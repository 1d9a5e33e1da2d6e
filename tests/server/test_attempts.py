"""What holds of a call whatever its attempts meet."""

import asyncio
import dataclasses

import pytest

from tests.support.provider import Say, error
from tests.support.proxies import until


@pytest.mark.parametrize("store", ["sqlite", "redis"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mode", ["enforce", "shadow"])
async def test_parallel_calls_each_get_a_step_number_of_their_own(start, provider, mode, stream):
    proxy = await start({"mode": mode})
    provider.go.clear()
    calls = asyncio.gather(*(proxy.chat(f"Task {at}", id="one", max_tokens=9, stream=stream) for at in range(5)))
    await until(lambda: provider.open == 5)
    provider.go.set()
    assert sorted(answer.headers["x-loopfuse-step"] for answer in await calls) == ["1", "2", "3", "4", "5"]


@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_a_call_keeps_its_step_number_across_its_retries(start, provider):
    proxy = await start()
    provider.script += [error(500), error(500), Say()]
    answers = [await proxy.chat(task, id="one") for task in ("One task", "Another")]
    assert len(provider.seen) == 4
    assert [answer.headers["x-loopfuse-step"] for answer in answers] == ["1", "2"]


async def test_an_attempt_that_a_bug_ends_is_charged_as_unanswered(start, monkeypatch):
    proxy = await start({"models": {"big": {"price": {"input": 0, "output": 100}}}})
    bugs = []

    async def send(outgoing, client):
        raise ZeroDivisionError

    monkeypatch.setattr(proxy.runtime, "services", dataclasses.replace(proxy.runtime.services, send=send))
    monkeypatch.setattr(proxy.runtime.observer, "bug", bugs.append)
    assert (await proxy.chat(max_tokens=50)).code == "internal_error"
    await until(lambda: not proxy.runtime.books.held_nanousd)
    assert ([type(bug) for bug in bugs], await proxy.spent()) == ([ZeroDivisionError], 50 * 100_000)
