"""Random holds, settlements, cancellations, crashes, window ends and reloads, against a simple model.

SIMULATE=1000000 runs that many operations on each ledger; SEED=n replays one run.
"""

import os
from collections import Counter
from random import Random

import pytest

from proxy.budget.accounts import budget_caps
from proxy.budget.room import HoldRequest
from proxy.ledger.contract import Settlement
from proxy.policy.schema import Budget

OPERATIONS = int(os.environ.get("SIMULATE", 3000))
SEEDS = [int(os.environ["SEED"])] if "SEED" in os.environ else [1, 2]


class Simulation:
    def __init__(self, seed, clock, open_ledger):
        self.chance, self.clock, self.open_ledger = Random(seed), clock, open_ledger
        self.spent, self.happened = Counter(), Counter()
        self.holds = {}  # id: (replica, accounts, amount)
        self.ended, self.crashed, self.total = [], [], 0

    async def run(self, operations):
        self.replicas = [await self.open_ledger() for _ in range(3)]
        await self.reload()
        steps = {
            self.hold: 460,
            self.settle: 330,
            self.cancel: 70,
            self.settle_again: 30,
            self.tick: 80,
            self.reload: 20,
            self.end_window: 7,
            self.crash: 3,
        }
        for self.number in range(operations):
            (step,) = self.chance.choices(list(steps), list(steps.values()))
            await step()
            self.happened[step.__name__] += 1
        days = await self.replicas[0].totals(["all"])
        assert days["all"]["cost"] == self.total
        for ledger in self.replicas:
            await ledger.close()

    def held(self, account):
        return [amount for _, accounts, amount in self.holds.values() if account in accounts]

    def check(self, balances):
        for account, balance in balances.items():
            held = self.held(account)
            assert (balance.nanousd, balance.held_nanousd, balance.holds) == (self.spent[account], sum(held), len(held))

    async def hold(self):
        chance, ledger = self.chance, self.chance.choice(self.replicas)
        limits = [cap.limit for cap in budget_caps(self.budgets, f"key{chance.randrange(4)}", "", self.clock.now())]
        least, fixed, each = chance.randrange(1, 40), chance.randrange(500), chance.randrange(1, 20)
        request = HoldRequest(
            f"h{self.number}", "", limits, fixed, 1, each, 1, least, least + chance.choice([0, 300]), ("all", "cost")
        )
        free = min(limit.max_nanousd - self.spent[limit.account] - sum(self.held(limit.account)) for limit in limits)
        grant = await ledger.hold(request)
        assert (grant.output_tokens is not None) == (fixed + least * each <= free)
        if grant.output_tokens is None:
            self.happened["refused"] += 1
        else:
            assert least <= grant.output_tokens <= request.most
            assert fixed + grant.output_tokens * each <= free
            self.holds[request.id] = ledger, [limit.account for limit in limits], fixed + grant.output_tokens * each
        self.check(grant.balances)

    def charge(self, id, amount):
        ledger, accounts, _ = self.holds.pop(id)
        self.spent.update(dict.fromkeys(accounts, amount))
        self.total += amount
        self.ended = [*self.ended[-20:], (ledger, id)]

    async def settle(self, is_free=False):
        if self.holds:
            id = self.chance.choice(list(self.holds))
            ledger, accounts, held = self.holds[id]
            amount = 0 if is_free else self.chance.randrange(held + 1)
            self.charge(id, amount)
            await ledger.settle(Settlement(id, amount))
            self.check(await ledger.balances(accounts))

    async def cancel(self):
        await self.settle(is_free=True)

    async def settle_again(self):
        if self.ended:
            ledger, id = self.chance.choice(self.ended)
            if ledger in self.replicas:  # the total at the end shows that this cost nothing
                await ledger.settle(Settlement(id, 999))

    async def tick(self):
        self.clock.time += self.chance.uniform(0, 10)
        for ledger in self.replicas:
            assert await ledger.upkeep() == 0

    async def end_window(self):
        """Every replica falls silent meanwhile, and none may be taken for dead."""
        await self.tick()
        self.clock.time += 3600
        await self.tick()
        for account in [account for account in self.spent if not self.held(account)]:
            del self.spent[account]

    async def reload(self):
        caps = self.chance.randrange(2, 12) / 10**6, self.chance.randrange(10, 40) / 10**6
        self.budgets = [
            ("", Budget(name=scope, scope=scope, window="hour", max_usd=cap))
            for scope, cap in zip(("key", "all"), caps, strict=True)
        ]

    async def crash(self):
        dead = self.replicas.pop(self.chance.randrange(3))
        self.replicas.append(await self.open_ledger())
        orphans = {id: amount for id, (ledger, _, amount) in self.holds.items() if ledger is dead}
        charged = 0
        for _ in range(8):
            for ledger in self.replicas:
                charged += await ledger.upkeep()
            self.clock.time += 10
        assert charged == sum(orphans.values())
        for id, amount in orphans.items():
            self.charge(id, amount)
        for ledger in self.replicas:
            await ledger.upkeep()
        await dead.close()


@pytest.mark.parametrize("store", ["sqlite", "redis", "memory"])
@pytest.mark.parametrize("seed", SEEDS)
async def test_the_ledger_agrees_with_the_model(open_ledger, clock, seed):
    simulation = Simulation(seed, clock, open_ledger)
    await simulation.run(OPERATIONS // 2)
    assert min(simulation.happened[what] for what in ("refused", "crash", "end_window", "reload")) > 0
