"""Starting and stopping a proxy."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from socket import socket

from aiohttp import web

from proxy.server.app import build_app
from proxy.server.runtime import Runtime

IDLE_CONNECTION_SECONDS = 130  # above the idle times of common load balancers
BACKLOG = 4096


def url_of(host: str, port: int) -> str:
    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    return f"http://{shown}:{port}"


@asynccontextmanager
async def serving(runtime: Runtime, host: str, port: int, sockets: Sequence[socket] = ()) -> AsyncIterator[str]:
    """Gives the proxy's URL. Closes the runtime at the end. Given sockets, it listens on those."""
    # aiohttp's own messages about malformed requests quote their headers, keys included.
    quiet = logging.Logger("loopfuse.http")
    quiet.disabled = True
    runner = web.AppRunner(
        build_app(runtime), handler_cancellation=True, access_log=None, logger=quiet, shutdown_timeout=1,
        keepalive_timeout=IDLE_CONNECTION_SECONDS,
    )  # fmt: skip
    try:
        await runner.setup()
        await runtime.start()
        for each in sockets:
            await web.SockSite(runner, each, backlog=BACKLOG).start()
        if not sockets:
            await web.TCPSite(runner, host, port, backlog=BACKLOG).start()
        yield url_of(host, runner.addresses[0][1])
    finally:
        await runtime.drain(0)
        await runner.cleanup()
        await runtime.close()
