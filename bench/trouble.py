"""Stock clients through a rate-limit storm and an outage, in real time: python -m bench.trouble"""

import asyncio
import random
import time
from collections import Counter

import aiohttp
import openai

from bench.contenders import POLICY, arena
from tests.support.provider import Provider, Say, error

RATE, AGENTS, STEPS = 20, 50, 10


class Limiter:
    """A token bucket with an exact hint, or fixed one-second windows with `Retry-After: 1`, or no hint at all."""

    def __init__(self, kind: str) -> None:
        self.kind, self.tokens, self.at = kind, float(RATE), time.monotonic()

    def __call__(self, seen: object) -> object:
        now = time.monotonic()
        refill = (int(now) - int(self.at) if self.kind == "fixed windows" else now - self.at) * RATE
        self.tokens, self.at = min(RATE, self.tokens + refill), now
        if self.tokens >= 1:
            self.tokens -= 1
            return Say()
        hints = {
            "token bucket": {"retry_after_ms": f"{(1 - self.tokens) / RATE * 1000:.0f}"},
            "fixed windows": {"Retry_After": "1"},
        }
        return error(429, **hints.get(self.kind, {}))(seen)


async def agent(client: openai.AsyncOpenAI, number: int) -> bool:
    messages = []
    for step in range(STEPS):
        messages.append({"role": "user", "content": f"Agent {number}, step {step}"})
        try:
            reply = await client.chat.completions.create(model="big", messages=messages)
        except openai.RateLimitError:
            return False
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return True


async def storm(kind: str, guarded: bool) -> None:
    provider = await Provider(Limiter(kind)).start()
    with arena() as ground:
        url = (
            f"http://127.0.0.1:{ground.loopfuse(provider.runner.addresses[0][1]).port}/v1" if guarded else provider.url
        )
        async with openai.AsyncOpenAI(base_url=url, api_key="k") as client:
            began = time.monotonic()
            finished = sum(await asyncio.gather(*(agent(client, number) for number in range(AGENTS))))
            seconds = time.monotonic() - began
    await provider.stop()
    each = len(provider.seen) / sum(seen.cost > 0 for seen in provider.seen)
    took = f"{seconds:.1f} s, {seconds / (AGENTS * STEPS / RATE - 1):.2f}× the minimum" if finished == AGENTS else ""
    print(f"| {kind} | {'loopfuse' if guarded else 'no proxy'} | {finished} of {AGENTS} | {each:.2f} | {took} |")


async def two_deployments(is_configured: bool, workers: int, kills_one: bool = False) -> None:
    """Each admits 20 requests a second. The policy may say so, or leave the proxy to learn it from 429s."""
    providers = [await Provider(Limiter("token bucket")).start() for _ in range(2)]
    rate = f", rate: {{requests_per_minute: {RATE * 60}}}" * is_configured
    policy = POLICY.replace("1m}}", "1m, deployments: [{upstream: east}, {upstream: west}]}}") + "upstreams:\n"
    for name, provider in zip(("east", "west"), providers, strict=True):
        policy += f"  {name}: {{base_url: '{provider.url}'{rate}}}\n"
    with arena() as ground:
        port = ground.loopfuse(providers[0].runner.addresses[0][1], policy, workers=workers).port
        async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="k", max_retries=0) as client:
            began = time.monotonic()
            agents = asyncio.gather(*(agent(client, number) for number in range(2 * AGENTS)))
            if kills_one:
                await asyncio.sleep(15)
                await providers[1].stop()
            finished, seconds = sum(await agents), time.monotonic() - began
    await asyncio.gather(*(provider.stop() for provider in providers[: 2 - kills_one]))
    refused = sum(not seen.cost for provider in providers for seen in provider.seen)
    how = ("configured" if is_configured else "learned") + ", one killed after 15 s" * kills_one
    print(f"| {how} | {workers} | {finished} of {2 * AGENTS} | {2 * AGENTS * STEPS / seconds:.1f} | {refused} |")


async def outage(calls: int = 10_000, seconds: int = 125) -> None:
    """The primary fails 30% of calls, is down from second 30 to 90, then is well."""
    chance, statuses, primary = random.Random(1), Counter(), Counter()

    def phase() -> str:
        elapsed = time.monotonic() - began
        return "flaky" if elapsed < 30 else "first 2 s down" if elapsed < 32 else "down" if elapsed < 90 else "well"

    def brain(seen: object) -> object:
        if seen.body["model"] != "big":
            return Say()
        primary[phase()] += 1
        return error(503)(seen) if chance.random() < {"flaky": 0.3, "well": 0}.get(phase(), 1) else Say()

    provider, while_down = await Provider(brain).start(), []
    with arena() as ground:
        policy = POLICY.replace("1m}}", "1m, fallbacks: [small]}, small: {price: {input: 1, output: 1}}}")
        url = f"http://127.0.0.1:{ground.loopfuse(provider.runner.addresses[0][1], policy).port}/v1/chat/completions"

        async def one(number: int) -> None:
            await asyncio.sleep(number * seconds / calls)
            sent, when = time.monotonic(), phase()
            async with http.post(
                url, json={"model": "big", "messages": [{"role": "user", "content": str(number)}]}
            ) as reply:
                statuses[reply.status] += 1
            while_down.extend([time.monotonic() - sent] * (when == "down"))

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            began = time.monotonic()
            await asyncio.gather(*map(one, range(calls)))
    await provider.stop()
    print(f"\nOutage: {statuses[200]:,} of {calls:,} calls succeeded. Requests to the primary: {dict(primary)}.")
    print(f"The {len(while_down):,} calls of the last 58 s of the outage took at most {max(while_down) * 1000:.0f} ms.")


async def main() -> None:
    print("| Limiter | Through | Agents finished | Requests a success | Time |\n|---|---|---:|---:|---|")
    for kind in ("token bucket", "fixed windows", "no hint"):
        await storm(kind, guarded=True)
        await storm(kind, guarded=False)
    await outage()
    await deployments()


async def deployments() -> None:
    print("\n| Rates | Workers | Agents finished | Calls a second | 429s |\n|---|---:|---:|---:|---:|")
    for settings in ((True, 1), (True, 2), (False, 1), (True, 1, True)):
        await two_deployments(*settings)


if __name__ == "__main__":
    asyncio.run(main())
