"""Counting how runs end. Nobody tells us when one is abandoned, so that is what ten quiet minutes mean."""

from collections import OrderedDict
from itertools import islice, takewhile

from proxy.budget.room import Balance
from proxy.core.money import NANO
from proxy.ledger.contract import Ledger
from proxy.observe.metrics import Metrics
from proxy.observe.record import CallRecord
from proxy.runs.conversation import ACTIVE_SECONDS

MOST_FOLLOWED = 50_000


class Runs:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._running: OrderedDict[str, tuple[float, str, int, int]] = OrderedDict()  # last call, agent, cost, steps

    def __len__(self) -> int:
        return len(self._running)

    def called(self, record: CallRecord, balance: Balance) -> None:
        was_running = self._running.pop(record.conversation, None)
        if record.ends_run:
            ending = "stopped" if record.outcome == "stopped" else "finished"
            self._ended(ending, record.agent, balance.nanousd, balance.steps)
        elif record.outcome != "stopped" and (was_running or record.api not in ("/embeddings", "/completions")):
            self._running[record.conversation] = record.at, record.agent, balance.nanousd, balance.steps
            if len(self._running) > MOST_FOLLOWED:
                self._running.popitem(last=False)

    def _ended(self, ending: str, agent: str, nanousd: int, steps: int) -> None:
        self._metrics.runs(agent, ending).inc()
        self._metrics.run_cost(agent).observe(nanousd / NANO)
        self._metrics.run_steps(agent).observe(steps)

    async def count_abandoned(self, ledger: Ledger) -> None:
        before = ledger.now() - ACTIVE_SECONDS
        quiet = dict(islice(takewhile(lambda entry: entry[1][0] < before, self._running.items()), 1000))
        if not quiet:
            return
        stored = {conversation.id: conversation for conversation in await ledger.conversations(list(quiet))}
        for id, run in quiet.items():
            if self._running.get(id) is run:
                del self._running[id]
                if id not in stored or stored[id].last_at <= run[0]:  # else another replica has served it since
                    self._ended("abandoned", *run[1:])
