"""What one running proxy shares between its calls, and its housekeeping."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from random import Random

import aiohttp

from proxy.bounded import BoundedMap
from proxy.clock import Clock
from proxy.ledger.books import Books
from proxy.ledger.contract import Ledger, LedgerUnavailable
from proxy.observe.alerts import Alerts
from proxy.observe.capture import CaptureFile
from proxy.observe.history import HistoryWriter
from proxy.observe.log import Log
from proxy.observe.metrics import Metrics
from proxy.observe.runs import Runs
from proxy.pricing.money import NANO, dollars
from proxy.server.call import Call
from proxy.server.settings import Settings
from proxy.upstream.client import new_session
from proxy.upstream.health import Health


class Runtime:
    def __init__(self, settings: Settings, ledger: Ledger, clock: Clock, log: Log, admin_token: str) -> None:
        self.clock, self.log, self.admin_token = clock, log, admin_token
        self.books = Books(ledger)
        self.session: aiohttp.ClientSession = new_session()
        self.health = Health(clock)
        self.random = Random()
        self.metrics = Metrics()
        self.runs = Runs(self.metrics)
        self.history = HistoryWriter()
        self.capture = CaptureFile()
        self.alerts = Alerts(ledger, clock, self.metrics, log)
        self.digests: BoundedMap[str, str] = BoundedMap(1000)
        self.calls: dict[asyncio.Task[object], Call] = {}
        self.is_draining = False
        self._was_reachable = True
        self._chores: list[asyncio.Task[None]] = []
        self._closing = asyncio.Event()
        self.use(settings)

    def use(self, settings: Settings) -> None:
        self.settings = settings
        for agent in (settings.default.name, *settings.agents):
            self.metrics.expect_agent(agent)

    async def start(self) -> None:
        await self.keep_books()
        self.every(0.2, self._flush_lines)
        self.every(1, self.keep_books)

    def every(self, seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
        async def repeat() -> None:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._closing.wait()
                        return
                try:
                    await chore()
                except Exception as error:  # leases must go on being renewed
                    self.log_bug(error)

        self._chores.append(asyncio.create_task(repeat()))

    def log_bug(self, error: BaseException) -> None:
        """Where, but not the error's own text, which may quote a prompt."""
        frames = "".join(traceback.format_tb(error.__traceback__, -6))
        self.log.say("error", f"a bug in loopfuse: {type(error).__name__}\n{frames}")

    async def _flush_lines(self) -> None:
        self.books.wake_all()
        if trouble := self.capture.flush():
            self.log.say("error", trouble)
        self.log.flush()

    async def keep_books(self) -> None:
        books, was_reachable = self.books, self._was_reachable
        if charged := await books.upkeep():
            self.metrics.cost("default", "crashed").inc(charged / NANO)
            self.log.say(
                "warning", f"charged an estimated {dollars(charged)} for calls that were open when a proxy died"
            )
        self._was_reachable = books.is_reachable
        if books.is_reachable != was_reachable:
            self.log.say(
                *(("info", "the ledger is back") if books.is_reachable else ("error", "the ledger is unavailable"))
            )
        if books.is_reachable:
            with suppress(LedgerUnavailable):
                await self.history.flush(books.ledger)
                await self.end_halted_calls()
                await self.runs.count_abandoned(books.ledger)

    async def end_halted_calls(self) -> None:
        """An operator may have stopped them at another replica."""
        calls = [call for call in self.calls.values() if call.conversation and not call.is_shadow]
        if not calls:
            return
        paused = await self.books.ledger.paused_agents()
        halted = await self.books.ledger.halted(list({call.decision.conversation for call in calls}))
        for call in calls:
            if call.decision.conversation in halted or call.decision.agent in paused:
                call.watch.interrupt("halted")

    async def drain(self, seconds: float) -> None:
        self.is_draining = True
        if self.calls:
            await asyncio.wait(self.calls, timeout=seconds)
        self.end_all_calls()
        if self.calls:
            await asyncio.wait(self.calls, timeout=5)

    def end_all_calls(self) -> None:
        for call in self.calls.values():
            call.watch.interrupt("shutdown")

    async def close(self) -> None:
        await self.drain(0)
        self._closing.set()
        await asyncio.gather(*self._chores)
        await self.keep_books()
        if self.books.owed:
            self.log.say("error", "the ledger is away, so some calls will be charged their whole hold")
        await self.alerts.close()
        await self.session.close()
        await self.books.ledger.close()
        if trouble := self.capture.flush(wait=True):
            self.log.say("error", trouble)
        self.log.flush(wait=True)
