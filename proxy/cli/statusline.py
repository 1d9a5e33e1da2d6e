"""`loopfuse statusline`. A status bar runs it several times a second, so it imports next to nothing."""

import json
import os
import select
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from proxy.admin import run_notes, serve_notes
from proxy.cli.amounts import money
from proxy.cli.terminal import printable

_INPUT_SECONDS = 0.05
_LONGEST_INPUT = 65536
_ANSWER_SECONDS = 0.5


@click.command()
def statusline() -> None:
    """Print one line for a coding agent's status bar: spend, cap and any question."""
    click.echo(f"loopfuse: {printable(_status())}")


def _status() -> str:
    if path := os.environ.get(run_notes.VARIABLE):
        note = run_notes.read_note(Path(path))
        return note.status if note else "its run is over"
    if conversation := _served_conversation():
        return _of_conversation(conversation)
    if runs := run_notes.live_runs():
        return f"outside the run in {runs[0].project}, which is at {runs[0].status}"
    return "no run here"


def _served_conversation() -> Any:
    """The one at a `serve` on this machine that the agent's session names."""
    proxies = serve_notes.live_proxies()
    session = _session_id() if proxies else ""
    for proxy in proxies if session else ():
        with suppress(OSError, ValueError, KeyError):
            if found := _search(proxy, session):
                return found[0]
    return None


def _session_id() -> str:
    """Claude Code describes its session on stdin."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        if not sys.stdin.isatty() and select.select([sys.stdin], [], [], _INPUT_SECONDS)[0]:
            return str(json.loads(os.read(sys.stdin.fileno(), _LONGEST_INPUT))["session_id"])
    return ""


def _search(proxy: serve_notes.ServeNote, session: str) -> Any:
    from http.client import HTTPConnection, HTTPException
    from urllib.parse import urlencode, urlsplit

    token = serve_notes.given_token() or proxy.token_file.read_text().strip()
    connection = HTTPConnection(urlsplit(proxy.url).netloc, timeout=_ANSWER_SECONDS)
    try:
        path = f"/admin/conversations?{urlencode({'q': session, 'limit': 1})}"
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
        return json.load(connection.getresponse())["conversations"]
    except HTTPException:
        return []
    finally:
        connection.close()


def _of_conversation(conversation: Any) -> str:
    line = money(conversation["spent_of_max_usd"])
    if conversation["max_usd"] is not None:
        line += f" of {money(conversation['max_usd'])}"
    show = f"see loopfuse show {conversation['id'][:8]}"
    if conversation.get("question"):
        return f"{line} · waiting for you, {show}"
    return f"{line} · stopped: {conversation['code']}, {show}" if conversation["code"] else line
