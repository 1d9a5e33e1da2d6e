"""`make soak`: a long run of good and bad traffic, to see that nothing grows or stays held. Linux only."""

import argparse
import asyncio
import json
import os
import random
import re
import time
from collections import Counter
from contextlib import suppress

import aiohttp

from bench.contenders import TOKEN, Arena, Contender, arena
from bench.traffic import HUGE, SMALL, Connection, Conversation, nonce, stream_body

POLICY = """
models: {unsure: {price: {input: 8, output: 40}}}
unknown_models: {price: {input: 8, output: 40}}
conversation: {idle_expiry: 60s}
budgets: [{name: daily, max_usd: 9000k}, {name: everything, scope: all, window: total, max_usd: 9000k}]
retries: {base_delay: 1ms}
"""
KEYS = [f"sk-{nonce()}" for _ in range(5000)]
STEPS = 5


class Soak:
    def __init__(self, proxy: Contender, conversations: int) -> None:
        self.proxy, self.left, self.seen = proxy, conversations, Counter[object]()

    async def work(self) -> None:
        connection = await Connection.open(self.proxy)
        while self.left > 0:
            self.left -= 1
            key, fault = random.choice(KEYS), random.choices(["", "fail", "limit"], [94, 4, 2])[0]
            size, step = (HUGE, HUGE.steps // 2) if random.random() < 0.02 else (SMALL, 0)
            conversation = Conversation(size, f"model-{nonce()}", step, fault)
            for _ in range(STEPS):
                connection.send(conversation.body(), key)
                status, reply = await connection.receive()
                self.seen[status] += 1
                if status == 200:
                    conversation.take(reply)
            if random.random() < 0.1:
                await self.misbehave(key, conversation)
        connection.writer.close()

    async def misbehave(self, key: str, conversation: Conversation) -> None:
        kind = random.choice(["half-sent", "left a plain call", "left a stream", "cut stream", "slow reader"])
        self.seen[kind] += 1
        connection = await Connection.open(self.proxy)
        if kind == "half-sent":
            connection.send(conversation.body(), key, cut=random.randrange(1, 400))
        elif kind == "left a plain call":
            connection.send(conversation.body(), key)
        elif kind == "slow reader":
            connection.send(stream_body(conversation.model, nonce(), 100, 0), key)
            connection.writer.transport.pause_reading()
        else:
            connection.send(
                stream_body("unsure", ("cut" if kind == "cut stream" else "leave") + nonce(), 50, 0.02), key
            )
        await asyncio.sleep(random.uniform(0, 0.3))
        if kind in ("slow reader", "cut stream"):
            connection.writer.transport.resume_reading()
            await connection.receive()
        connection.writer.close()


async def sample(soak: Soak, ground: Arena, http: aiohttp.ClientSession, began: float) -> None:
    metrics = await (await http.get("/metrics")).text()
    series, held = metrics.count("\nloopfuse_"), re.findall(r"\nloopfuse_held_usd (\S+)", metrics)[0]
    files, ledger = (
        len(os.listdir(f"/proc/{soak.proxy.process.pid}/fd")),
        (ground.folder / "loopfuse.db").stat().st_size,
    )
    print(
        f"| {time.monotonic() - began:.0f} | {soak.seen.total():,} | {soak.proxy.megabytes():.0f} | {files} | {series} "
        f"| {ledger / 1e6:.0f} | {float(held):.0f} |",
        flush=True,
    )


async def main(conversations: int) -> None:
    with arena() as ground:
        mock = ground.mock()
        soak, began = Soak(ground.loopfuse(mock.port, POLICY), conversations), time.monotonic()
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{soak.proxy.port}", headers={"Authorization": f"Bearer {TOKEN}"}
        ) as http:
            print("| Seconds | Calls | Resident MB | Open files | Series | Ledger MB | Held $ |\n" + "|---:" * 7 + "|")
            workers = asyncio.gather(*(soak.work() for _ in range(64)))
            while not workers.done():
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.shield(workers), 60)
                await sample(soak, ground, http, began)
            await asyncio.sleep(10)
            await sample(soak, ground, http, began)
            report = await (await http.get("/admin/report?by=model")).json()
            still_held = (await (await http.get("/admin/budgets")).json())["budgets"][1]["accounts"][0]["held_usd"]
        whole, cut = (bill / 1e9 for bill in json.loads(await (await Connection.open(mock)).post(b"{}")))
        estimated = sum(row["cost_usd"] for row in report["rows"] if row["model"] == "unsure")
        bugs = (ground.folder / "loopfuse.log").read_text().count("a bug in loopfuse")
    print(f"\n{dict(soak.seen)}\nHeld in the ledger: ${still_held}. Bugs logged: {bugs}.")
    print(f"Calls read whole: ledger ${report['total']['cost_usd'] - estimated:.6f}, bill ${whole:.6f}.")
    print(f"Streams cut or left, which are estimated: ledger ${estimated:.6f}, bill ${cut:.6f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=100_000)
    asyncio.run(main(parser.parse_args().conversations))
