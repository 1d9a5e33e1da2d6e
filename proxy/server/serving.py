"""Starting and stopping a proxy."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from proxy.server.app import build_app
from proxy.server.runtime import Runtime

IDLE_CONNECTION_SECONDS = 130  # above the idle times of common load balancers


@asynccontextmanager
async def serving(runtime: Runtime, host: str, port: int) -> AsyncIterator[str]:
    """Gives the proxy's URL. Closes the runtime at the end."""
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
        await web.TCPSite(runner, host, port, backlog=4096).start()
        shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        yield f"http://{shown}:{runner.addresses[0][1]}"
    finally:
        await runtime.drain(0)
        await runner.cleanup()
        await runtime.close()
