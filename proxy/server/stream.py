"""An upstream's event stream, from its first content to its end."""

import asyncio
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web

from proxy.apis.api import StreamReader
from proxy.apis.body import MAX_BODY_BYTES, parse_reply
from proxy.apis.sse import EventSplitter, EventTooLarge, event_data
from proxy.conversation.memory import Stopped
from proxy.guards.runaway import RUNAWAY, RunawayWatch
from proxy.server.call import Call
from proxy.server.holding import Ticket
from proxy.server.watch import Interrupted
from proxy.upstream import client, failures
from proxy.upstream.failures import Failure, Kind

# Usage follows the last content at once. Holding that content back this long lets us settle before the client acts.
TAIL_GRACE_SECONDS = 0.05
TAIL_SECONDS = 30
_MOST_BYTES_A_TOKEN = 16  # on average over a whole reply


class Stream:
    def __init__(self, call: Call, ticket: Ticket, response: aiohttp.ClientResponse, reader: StreamReader) -> None:
        self.reader, self.headers = reader, response.headers
        self._call, self._ticket, self._response = call, ticket, response
        self.on_close: Callable[[], None] | None = None
        self._splitter = EventSplitter()
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._is_over = False
        self._runaway = RunawayWatch() if call.rules.loops.enabled else None
        self._most_tokens = float("inf") if call.is_shadow else ticket.output_tokens * ticket.request.choices
        self._most_bytes = (self._most_tokens + 16) * _MOST_BYTES_A_TOKEN

    async def start(self) -> None:
        """Until there is content, a failure can still be retried."""
        while not self.reader.started:
            await self._read()

    async def read_whole(self) -> None:
        with self._call.watch.during(self._call.timeouts.idle):
            while not self.reader.finished:
                await self._read()
        await self._read_tail(TAIL_SECONDS)

    async def relay(self, to: web.StreamResponse, before_ending: Callable[[], Awaitable[None]]) -> None:
        """Leaves the last events to `take`. If they must go out early, `before_ending` runs first."""
        watch = self._call.watch
        with watch.during(self._call.timeouts.idle):
            while not self.reader.finished:
                if self._unsent:
                    await to.write(self.take())
                await self._read()
        if not await self._read_tail(TAIL_GRACE_SECONDS):
            await before_ending()
            await write_last(self._call, to, self.take())
            await self._read_tail(TAIL_SECONDS)

    def take(self) -> bytes:
        events, self._unsent, self._unsent_bytes = self._unsent, [], 0
        return self._call.settings.scrubbed(b"".join(events))

    def close(self) -> None:
        client.finish(self._response)
        if self.on_close:
            self.on_close()

    async def _read_tail(self, seconds: float) -> bool:
        """The reply is complete by now, whatever else happens."""
        try:
            with self._call.watch.during(min(seconds, self._call.timeouts.idle or seconds), outlives_client=True):
                while not self._is_over:
                    await self._read()
        except (Interrupted, Failure) as trouble:
            return self.reader.ended or isinstance(trouble, Failure) or trouble.reason != "timeout"
        return True

    async def _read(self) -> None:
        reader = self.reader
        if reader.partial.error:
            raise failures.from_error_in_reply(reader.partial.error, self._call.runtime.clock.now())
        if self._is_over or (reader.ended and not reader.finished):
            raise _broken("The upstream's stream ended before its reply was finished.")
        try:
            chunk = await self._response.content.readany()
            events = self._splitter.feed(chunk) if chunk else self._last_event()
        except client.CONNECTION_ERRORS as error:
            raise client.connection_failure(error, self._ticket.target.endpoint, "estimate") from None
        except EventTooLarge:
            raise _broken("The upstream sent an event of more than 32 MB.") from None
        moves = reader.moves
        for event in events:
            data = event_data(event)
            shown = data is None or reader.read(data)
            if reader.partial.error:
                return
            if shown:
                self._unsent.append(event)
                self._unsent_bytes += len(event)
            if not reader.finished:
                self._check_output()
        self._is_over = not chunk
        if reader.moves != moves and reader.started and not reader.finished:
            self._call.watch.extend()
        if self._unsent_bytes > MAX_BODY_BYTES:
            raise _broken("The upstream's reply is larger than 64 MB.")

    def _last_event(self) -> list[bytes]:
        """One that lacks only its blank line; half of one is dropped."""
        event = self._splitter.rest() + b"\n\n"
        data = event_data(event)
        return [event] if data and (data.startswith(b"[DONE]") or parse_reply(data)) else []

    def _check_output(self) -> None:
        seen = self.reader.partial
        if seen.pieces > self._most_tokens or seen.output_bytes > self._most_bytes:
            del self._unsent[-1:]
            self._call.act("cut")
            message = "loopfuse cut this reply: the upstream went on past the output limit that was held for it."
            raise Failure(Kind.REFUSED, 502, message, billing="hold", code="output_limit_ignored")
        watch = self._runaway
        if watch and seen.output_bytes >= watch.next_check and watch.is_runaway(self.reader.prose, seen.output_bytes):
            self._runaway = None
            self._call.refuse(Stopped(RUNAWAY))


def _broken(message: str) -> Failure:
    return Failure(Kind.BROKEN, 502, message, billing="estimate")


async def write_last(call: Call, to: web.StreamResponse, data: bytes, *, end: bool = False) -> None:
    """To a client that may have left, or stopped reading."""
    try:
        async with asyncio.timeout(call.timeouts.idle if call.watch.reason is None else 1):
            await (to.write_eof(data) if end else to.write(data))
    except (ConnectionError, TimeoutError):
        if transport := call.request.transport:
            transport.abort()
