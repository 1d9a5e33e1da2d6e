"""One proxy's way to redis.lua: in order, at most once, and noticing when the server has lost a write."""

import asyncio
import secrets
import time
from collections.abc import Awaitable
from hashlib import sha1
from importlib.resources import files
from typing import Any, NamedTuple

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, OutOfMemoryError, RedisError

from proxy.core.clock import Clock
from proxy.core.json import encode
from proxy.ledger.contract import LedgerUnavailable

TIMEOUT_SECONDS = 3
_SCRIPT = files(__package__).joinpath("redis.lua").read_bytes()
_SCRIPT_ID = sha1(_SCRIPT, usedforsecurity=False).hexdigest()


class _Queued(NamedTuple):
    head: tuple[str, bytes, str]
    values: tuple[bytes, ...]
    future: asyncio.Future[Any]

    def fail(self, cause: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(LedgerUnavailable(cause))


class RedisLink:
    """The operations of one event-loop turn travel together, on one connection and so in order."""

    def __init__(self, url: str, clock: Clock | None) -> None:
        # No retries: a script whose answer was lost may have run.
        self.redis = Redis.from_url(
            url, retry=Retry(NoBackoff(), 0), protocol=2, socket_connect_timeout=TIMEOUT_SECONDS
        )
        self.losses = 0
        self._clock, self._offset = clock, 0.0
        self._owner = secrets.token_hex(8)
        self._sent = self._answered = self._loss = 0  # operations' numbers: see `admit` in the script
        self._queue: list[_Queued] = []
        self._sender: asyncio.Task[None] | None = None

    def now(self) -> float:
        return self._clock.now() if self._clock else time.monotonic() + self._offset

    def run(self, operation: str, arguments: object, *values: bytes) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        now = repr(self._clock.now()) if self._clock else ""
        self._queue.append(_Queued((operation, encode(arguments), now), values, future))
        if self._sender is None:
            self._sender = asyncio.create_task(self._send_all())
        return future

    async def command(self, command: Awaitable[Any] | Any) -> Any:
        """For a read that needs no script."""
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await command
        except (RedisError, OSError) as error:
            raise LedgerUnavailable(error) from None

    async def _send_all(self) -> None:
        try:
            while self._queue:
                batch, self._queue = self._queue, []
                try:
                    async with asyncio.timeout(TIMEOUT_SECONDS):
                        await self._send(batch)
                except Exception as error:  # whatever it was, nobody may be left waiting
                    for queued in batch:
                        queued.fail(error)
        finally:
            self._sender = None

    async def _send(self, batch: list[_Queued]) -> None:
        pipeline, first = self.redis.pipeline(transaction=False), self._sent + 1
        for head, values, _ in batch:
            self._sent += 1
            pipeline.execute_command("EVALSHA", _SCRIPT_ID, 0, *head, self._owner, self._sent, self._answered, *values)
        replies = await pipeline.execute(raise_on_error=False)
        unknown, is_suspect = [], False
        for number, (queued, reply) in enumerate(zip(batch, replies, strict=True), first):
            if isinstance(reply, NoScriptError):  # the server has restarted
                unknown.append(queued)
            elif isinstance(reply, Exception):
                queued.fail(reply)
                is_suspect |= not isinstance(reply, OutOfMemoryError)
            else:
                self._heard(number, queued.future, *reply)
        if is_suspect:  # after a failover this server only reads, and its address leads to another
            await self.redis.connection_pool.disconnect(inuse_connections=False)
        if unknown:
            await self.redis.script_load(_SCRIPT)
            await self._send(unknown)

    def _heard(self, number: int, future: asyncio.Future[Any], now: bytes, result: Any, loss: int | None) -> None:
        self._offset = float(now) - time.monotonic()
        if loss is not None:  # it was a write
            self._answered = number
            if loss > self._loss:
                self.losses += 1
                self._loss = loss
        if not future.done():
            future.set_result(result)
