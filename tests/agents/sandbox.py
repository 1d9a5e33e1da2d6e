"""Runs a command in a network namespace of its own, where the only servers are the loopback ports given to it.

Some agents call their provider directly, whatever their base URL. Here they can't. Each port is relayed through a Unix
socket, which namespaces share: `run` serves the outer end, and this file, as a script, serves the inner one.
"""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory


async def _pipe(reader, writer):
    with suppress(ConnectionError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    writer.close()


async def _relay(connect, reader, writer):
    with suppress(OSError, asyncio.CancelledError):
        far_reader, far_writer = await connect()
        await asyncio.gather(_pipe(reader, far_writer), _pipe(far_reader, writer))
    writer.close()


async def run(command, urls, folder, environment, seconds=240):
    """With only `environment`, a plain PATH and a new HOME under `folder`. Gives (exit status, stdout, stderr)."""
    home = folder / "home"
    home.mkdir(exist_ok=True)
    variables = {"HOME": str(home), "PATH": "/usr/sbin:/usr/bin:/bin", "LANG": "C.UTF-8"} | environment
    async with AsyncExitStack() as stack:
        sockets = stack.enter_context(TemporaryDirectory())
        for port in {int(url.split(":")[2].partition("/")[0]) for url in urls}:
            connect = partial(asyncio.open_connection, "127.0.0.1", port)
            stack.callback((await asyncio.start_unix_server(partial(_relay, connect), f"{sockets}/{port}")).close)
        unshare = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
        process = await asyncio.create_subprocess_exec(
            *unshare, sys.executable, __file__, sockets, *map(str, command), env=variables, cwd=folder,
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True,
        )  # fmt: skip
        try:
            out, err = await asyncio.wait_for(process.communicate(), seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, out.decode(errors="replace"), err.decode(errors="replace")


async def _inside(sockets, *command):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for path in Path(sockets).iterdir():
        await asyncio.start_server(partial(_relay, partial(asyncio.open_unix_connection, path)), "127.0.0.1", path.name)
    return await (await asyncio.create_subprocess_exec(*command)).wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(_inside(*sys.argv[1:])))
