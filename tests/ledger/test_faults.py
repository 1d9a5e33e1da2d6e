"""Three busy replicas meet overlapping faults. FAULT_SEEDS=100-199 runs those seeds.

A seed fixes the faults and the calls, but not how the sockets interleave them.
"""

import asyncio
import os
import random
import re
import shutil
import sqlite3
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass

import aiohttp
import pytest
import redis

from proxy.ledger import redis_link, sqlite_database
from proxy.ledger.contract import LedgerUnavailable, LedgerUnusable
from proxy.ledger.redis import RedisLedger
from proxy.ledger.sqlite import SqliteLedger
from proxy.ledger.sqlite_file import SqliteFile
from proxy.observe.log import Log
from proxy.policy.settings import Source
from proxy.server.runtime import Runtime
from proxy.server.serving import serving
from tests.support.ledger_faults import Freezable, Relay, budget, copy_database, said
from tests.support.provider import Say
from tests.support.proxies import TOKEN, Proxy, policy_text, until
from tests.support.redis_server import RedisServer

FIRST, LAST = map(int, os.environ.get("FAULT_SEEDS", "0-3").split("-"))
ROUNDS, CAP = 50, 6 * 10**9


@dataclass
class Call:
    proxy: Proxy
    tokens: int
    ends_in: int  # the round in which the provider answers
    seen: object = None
    answer: object = None
    hold_may_be_lost: bool = False
    charge_may_be_lost: bool = False

    @property
    def conversation(self):
        return self.answer and self.answer.headers.get("x-loopfuse-conversation")

    @property
    def cost(self):
        return self.seen.cost if self.seen else 0


class Trial:
    """Each fault is a generator, which begins it, yields, and ends it some rounds later."""

    def __init__(self, seed, folder, clock, provider, cleanup):
        self.random, self.folder, self.clock = random.Random(seed), folder, clock
        self.provider, self.cleanup, provider.brain = provider, cleanup, self.reply
        self.loses_data, self.has_lost, self.deletions = bool(seed & 2), False, 0
        self.round, self.calls, self.tasks = 0, {}, []
        self.proxies, self.stopped, self.killed, self.faulty = [], [], [], set()

    def settings(self, name):
        return Source(self.folder / name, self.provider.url, environment={}).load()

    async def add_replica(self):
        proxy = Proxy("")
        self.cleanup.push_async_callback(proxy.http.close)
        proxy.ledger, proxy.upkeep, proxy.deletions = Freezable(await self.open(proxy)), None, self.deletions
        proxy.runtime = Runtime(self.settings("policy.yaml"), proxy.ledger, self.clock, Log(proxy.log), TOKEN)
        proxy.life = await self.cleanup.enter_async_context(AsyncExitStack())
        proxy.url = await proxy.life.enter_async_context(serving(proxy.runtime, "127.0.0.1", 0))
        self.cleanup.callback(proxy.ledger.running.set)
        self.proxies.append(proxy)

    async def send(self, proxy, tokens, rounds=0, stream=False):
        name = f"call-{len(self.calls)}"
        self.calls[name] = call = Call(proxy, tokens, self.round + rounds)
        call.hold_may_be_lost = proxy.deletions < self.deletions
        with suppress(aiohttp.ClientError):
            call.answer = await proxy.chat(name, id=name, max_tokens=tokens + 10, stream=stream)
        return call

    async def reply(self, seen):
        call = self.calls[seen.body["messages"][0]["content"]]
        call.seen = seen
        await until(lambda: self.round >= call.ends_in, 60)
        call.charge_may_be_lost |= call.proxy.deletions < self.deletions
        return Say(tokens=call.tokens)

    async def upkeep(self, proxy):
        deletions = self.deletions
        await proxy.runtime.upkeep()
        proxy.deletions = deletions  # it wrote to the deleted file until now

    async def play(self):
        endings, pick = [], self.random.choice
        while self.round < ROUNDS or any(at >= self.round for at, _ in endings):
            for fault in [fault for at, fault in endings if at == self.round]:
                await anext(fault, None)
            while len(self.proxies) < 3 and None not in self.faulty:
                await self.add_replica()
            if self.round < ROUNDS and self.random.random() < 0.5:
                await anext(fault := self.some_fault(), None)
                endings.append((self.round + pick([1, 2, 4, 10]), fault))
            for proxy in self.proxies * 2:
                shape = self.random.randrange(2, 62, 2), pick([0, 0, 1, 3, 8]), pick([True, False])
                self.tasks.append(asyncio.create_task(self.send(proxy, *shape)))
                if proxy.upkeep is None or proxy.upkeep.done():
                    proxy.upkeep = asyncio.create_task(self.upkeep(proxy))
                    self.tasks.append(proxy.upkeep)
            self.clock.time += pick([1, 1, 4, 12])
            await asyncio.sleep(0.03)
            self.round += 1
        self.round += 100
        await asyncio.gather(*self.tasks)

    async def some_fault(self):
        """The store, which is None here, and each replica have one fault at a time."""
        targets = {fault: [None] for fault in (self.outage, *(self.losses if self.loses_data else ()))}
        targets |= dict.fromkeys((self.freeze, *self.troubles), self.proxies)
        targets |= dict.fromkeys((self.kill, self.stop), self.proxies[1:])  # the first lives, to notice every loss
        fault = self.random.choice([fault for fault in targets if targets[fault]])
        if (target := self.random.choice(targets[fault])) in self.faulty and fault not in (self.kill, self.stop):
            return
        print("round", self.round, fault.__name__, self.proxies.index(target) if target else "")
        self.faulty.add(target)
        async for _ in fault(target) if target else fault():
            yield
        self.faulty.discard(target)

    async def freeze(self, proxy):
        proxy.ledger.running.clear()
        yield
        proxy.ledger.running.set()

    async def kill(self, proxy):
        proxy.ledger.is_killed = True
        self.cleanup.push_async_callback(proxy.ledger.ledger.close)
        proxy.runtime.use(self.settings("silent.yaml"))
        self.end(proxy, self.killed)
        yield

    async def stop(self, proxy):
        self.end(proxy, self.stopped)
        yield

    def end(self, proxy, ended):
        self.proxies.remove(proxy)
        ended.append(proxy)
        self.tasks.append(asyncio.create_task(proxy.life.aclose()))

    async def charges(self):
        """By the call's name, as a proxy that starts now would find them."""
        ids = {name: call.conversation for name, call in self.calls.items() if call.conversation}
        ledger = await self.open()
        balances = await patiently(lambda: ledger.balances(list(ids.values())))
        await ledger.close()
        return {name: balances[id] for name, id in ids.items()}

    async def settled(self):
        return {
            name for name, balance in (await self.charges()).items() if balance.nanousd == self.calls[name].cost > 0
        }

    async def first_has_written(self):
        with suppress(LedgerUnavailable):
            await self.proxies[0].ledger.ledger.pause("nobody", False)
            return True

    def lose(self, kept=()):
        self.has_lost = True
        for call in (call for name, call in self.calls.items() if name not in kept):
            call.hold_may_be_lost = True
            call.charge_may_be_lost |= call.cost > 0


class OnRedis(Trial):
    async def prepare(self):
        self.losses = self.empty, self.roll_back, self.fail_over
        self.troubles = self.cut_off, self.lose_commands, self.lose_answers, self.delay
        self.relays, self.servers = [], 0
        self.use(self.new_folder())

    def new_folder(self):
        self.servers += 1
        return self.folder / f"redis-{self.servers}"

    def use(self, folder):
        folder.mkdir(exist_ok=True)
        self.data, self.server = folder, RedisServer(folder, "--appendonly", "yes", "--appendfsync", "no")
        self.cleanup.callback(self.server.kill)
        for relay in self.relays:
            relay.port = self.server.port

    async def open(self, proxy=None):
        if proxy:
            proxy.relay = await self.cleanup.enter_async_context(Relay(self.server.port))
            self.relays.append(proxy.relay)
        ledger = RedisLedger(proxy.relay.url if proxy else self.server.url, self.clock)
        await patiently(ledger.open)
        return ledger

    async def outage(self):
        self.server.kill()
        yield
        self.server.start()

    async def empty(self):
        if await self.first_has_written():
            with redis.Redis.from_url(self.server.url) as client:
                client.flushall()
            self.lose()
        yield

    async def roll_back(self, end=RedisServer.kill):
        kept, copy = await self.settled(), shutil.copytree(self.data, self.new_folder())
        yield
        if await self.first_has_written():
            old = self.server
            self.use(copy)
            end(old)
            self.lose(kept)

    def fail_over(self):
        def demote(old):
            with redis.Redis.from_url(old.url) as client:
                client.replicaof("127.0.0.1", self.server.port)

        return self.roll_back(demote)

    async def trouble(self, proxy, fault):
        proxy.relay.fault = fault
        yield
        proxy.relay.fault = None

    def cut_off(self, proxy):
        return self.trouble(proxy, "down")

    def lose_commands(self, proxy):
        return self.trouble(proxy, "lose_commands")

    def lose_answers(self, proxy):
        return self.trouble(proxy, "lose_answers")

    async def delay(self, proxy):
        late = proxy.relay.delay()
        yield
        proxy.relay.fault = None
        self.tasks.append(asyncio.create_task(self.deliver(late, self.round + self.random.choice([0, 1, 3, 12]))))

    async def deliver(self, late, at):
        await until(lambda: self.round >= at, 60)
        late.set()


class OnSqlite(Trial):
    async def prepare(self):
        self.losses, self.troubles = (self.delete, self.restore), (self.fill,)
        self.path = self.folder / "ledger.db"

    async def open(self, proxy=None):
        file = SqliteFile(self.path)
        if proxy:
            proxy.file = file
        return SqliteLedger(file, self.clock)

    async def outage(self):
        await self.charges()  # makes the file, if it was just deleted
        with closing(sqlite3.connect(self.path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            yield

    async def fill(self, proxy):
        """Writes that need a new page fail, and others don't."""
        with suppress(sqlite3.ProgrammingError):  # it is closed, after a deletion
            (connection := proxy.file.db).execute("PRAGMA max_page_count = 1")
        yield
        with suppress(sqlite3.ProgrammingError):
            connection.execute("PRAGMA max_page_count = 1000000")

    async def delete(self):
        self.path.unlink(missing_ok=True)
        self.deletions += 1
        self.lose()
        yield

    async def restore(self):
        kept = await self.settled()
        copy_database(self.path, backup := self.folder / f"backup-{self.round}.db")
        yield
        if await self.first_has_written():
            copy_database(backup, self.path)
            self.lose(kept)


async def patiently(operation):
    """While faults last the timeouts are short, and a busy machine may miss one."""
    for _ in range(20):
        with suppress(LedgerUnavailable, LedgerUnusable):
            return await operation()
    return await operation()


def assert_differences_are_explained(trial, charges, everyone):
    lines = [line for proxy in everyone for line in proxy.logged()]
    marked = {line["conversation"]: line.get("nanousd", 0) for line in lines if line.get("estimated")}
    unrecorded = {line["conversation"] for line in lines if "unrecorded" in line.get("actions", ())}
    estimates = 0
    for name, call in trial.calls.items():
        charge, has_ended = charges[name].nanousd if name in charges else 0, call.proxy not in trial.proxies
        if charge in (call.cost, marked.get(call.conversation)):
            continue
        if call.charge_may_be_lost or (has_ended and call.hold_may_be_lost):
            continue
        assert has_ended or (call.hold_may_be_lost and charge > call.cost), (name, charge, call.cost)
        if charge < call.cost:  # of a killed proxy's, only the call's own log line tells
            assert call.conversation in unrecorded, name
            assert call.proxy in trial.killed or said(call.proxy, "unrecorded calls will not be charged"), name
        elif has_ended:
            estimates += charge
        elif charge != 2 * call.cost:  # else its settlement went unanswered just as data was lost
            estimates += charge - call.cost
    return estimates


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
@pytest.mark.parametrize("kind", [OnSqlite, OnRedis])
async def test_a_minute_after_the_last_fault_all_is_well(
    kind, seed, tmp_path, clock, provider, another_provider, cleanup, monkeypatch
):
    webhook, trial = await another_provider(), kind(seed, tmp_path, clock, provider, cleanup)
    policy = {"loops": {"enabled": False}, "budgets": [{"name": "all", "scope": "all", "max_usd": CAP / 1e9}]}
    policy |= {"on_ledger_failure": "allow" if seed & 1 else "refuse"}
    (tmp_path / "silent.yaml").write_text(policy_text(policy))
    policy |= {"alerts": [{"url": webhook.url, "events": ["ledger_lost"]}]}
    (tmp_path / "policy.yaml").write_text(policy_text(policy))
    await trial.prepare()
    with monkeypatch.context() as patch:
        patch.setattr(redis_link, "TIMEOUT_SECONDS", 0.15)
        patch.setattr(sqlite_database, "LOCK_PATIENCE_SECONDS", 0.1)
        await trial.play()
    for _ in range(12):
        clock.time += 5
        for proxy in trial.proxies:
            await trial.upkeep(proxy)

    first, everyone, charges = trial.proxies[0], trial.proxies + trial.stopped + trial.killed, await trial.charges()
    assert provider.bill > 0
    assert not [line for proxy in everyone for line in said(proxy, "a bug in")]
    spent, held = await budget(first)
    assert (held, sum(balance.holds for balance in charges.values())) == (0, 0)
    assert spent == await first.spent() == sum(balance.nanousd for balance in charges.values())

    estimates = assert_differences_are_explained(trial, charges, everyone)
    logged = [re.search(r"\$([\d.]+)", line)[1] for proxy in everyone for line in said(proxy, "charged an estimated")]
    assert estimates / 1e9 <= sum(float(usd) + 10 ** -len(usd.partition(".")[2]) for usd in logged)  # they are rounded
    assert bool(said(first, "emptied, replaced or rolled back")) == trial.has_lost
    if trial.has_lost:
        await until(lambda: any("rolled back" in seen.body["text"] for seen in webhook.seen))

    billed = provider.bill
    calls = await asyncio.gather(*(trial.send(proxy, 10_000) for proxy in trial.proxies * 10))
    assert {call.answer.code for call in calls} == {None, "budget_exceeded"}
    assert 0.9 * CAP < spent + provider.bill - billed <= CAP
