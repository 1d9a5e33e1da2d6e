"""`loopfuse serve`."""

import asyncio
import errno
import gc
import os
import resource
import signal
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from urllib.parse import quote

import click

from proxy.admin import token
from proxy.cli import options, summary
from proxy.core.clock import Clock
from proxy.core.memory import return_large_blocks
from proxy.ledger.open import ledger_path, open_ledger
from proxy.observe.log import Log
from proxy.policy.catalog import find_listing
from proxy.policy.schema import TokenPrice
from proxy.policy.settings import Source
from proxy.server.reload import Reloader
from proxy.server.runtime import Runtime
from proxy.server.serving import serving


@click.command()
@options.policy
@options.upstream
@options.flag("host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@options.flag("port", default=8787, type=click.IntRange(0, 65535), show_default=True, help="0 takes a free one.")
@options.flag("ledger", metavar="PATH|redis://…", help="Where spend is kept. Default: SQLite in your state folder.")
@options.price
@options.flag("shadow", is_flag=True, help="Meter and report; change and refuse nothing.")
def serve(
    policy: Path | None,
    upstream: str | None,
    host: str,
    port: int,
    ledger: str | None,
    price: TokenPrice | None,
    shadow: bool,
) -> None:
    """Run the proxy."""
    source = Source(policy, upstream, price, shadow, host, options.OWN_ENVIRONMENT, Path(options.DOTENV))
    with options.explained():
        asyncio.run(_serve(source, port, ledger))


async def _serve(source: Source, port: int, location: str | None) -> None:
    content, clock, token_path = source.read(), Clock(), token.token_file(location)
    settings = source.load(content)
    admin_token = token.obtain_token(token_path)
    if (viewer_token := os.environ.get(token.VIEWER_VARIABLE, "").strip()) == admin_token:
        raise click.ClickException(f"{token.VIEWER_VARIABLE} is the admin token; give it a value of its own")
    ledger, warnings = await open_ledger(location, clock)
    log = Log(sys.stderr.buffer, readable=sys.stderr.isatty())
    runtime = Runtime(settings, ledger, clock, log, admin_token, viewer_token)
    _tune_process()
    stopping, reloader, reloads = asyncio.Event(), Reloader(runtime, source, content), set[asyncio.Task[None]]()

    def stop() -> None:
        if stopping.is_set():
            runtime.end_all_calls()
        stopping.set()

    def reload() -> None:
        reloads.add(task := asyncio.create_task(reloader.reload()))
        task.add_done_callback(reloads.discard)

    for number, handler in ((signal.SIGTERM, stop), (signal.SIGINT, stop), (signal.SIGHUP, reload)):
        asyncio.get_running_loop().add_signal_handler(number, handler)
    async with AsyncExitStack() as stack:
        try:
            url = await stack.enter_async_context(serving(runtime, source.host, port))
        except OSError as error:
            cause = "the address is already in use" if error.errno == errno.EADDRINUSE else error.strerror
            message = f"can't listen on {source.host}:{port}: {cause}; change --port or --host"
            raise click.ClickException(message) from None
        stack.enter_context(token.announced(url, token_path, location))
        where = token.VARIABLE if os.environ.get(token.VARIABLE) else token_path
        # Only a person's terminal gets the token; anything else may be a log.
        way_in = f"#token={quote(admin_token)}" if sys.stdout.isatty() else f" (its token is in {where})"
        lines = [("base_url", f"{url}/v1"), *summary.upstream_lines(settings), *summary.limits_lines(settings.policy)]
        if not source.path and Path(options.POLICY_FILE).exists():
            warnings.append(f"{options.POLICY_FILE} is here but not in use; add --policy {options.POLICY_FILE}")
        lines += [("policy", str(source.path or "built in")), ("ledger", str(ledger_path(location) or "Redis"))]
        lines.append(("dashboard", f"{url}/dashboard{way_in}"))
        lines += [("note", note) for note in (*summary.advice(settings), *warnings)]
        click.echo(f"loopfuse is ready.\n{summary.aligned(lines)}")
        if source.path:
            runtime.every(0.5, reloader.poll)
        await stopping.wait()
        if runtime.calls:
            runtime.log.say("info", f"waiting for {len(runtime.calls)} calls to finish; signal again to end them now")
        await runtime.drain(runtime.settings.policy.drain_timeout)


def _tune_process() -> None:
    find_listing("", None)  # loads the price data now, not in the first call
    with suppress(ValueError, OSError):  # each open call takes two sockets
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if hard == resource.RLIM_INFINITY else hard, hard))
    # A parsed request is thousands of short-lived objects, which would set off collections for nothing.
    gc.freeze()
    gc.set_threshold(50_000)
    return_large_blocks()
