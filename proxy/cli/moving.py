"""`loopfuse export` and `loopfuse import`."""

import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO

import click
from rich.console import Console
from rich.progress import Progress

from proxy.cli import options
from proxy.cli.remote import money, print_json, print_table
from proxy.cli.times import utc
from proxy.core.clock import NEVER
from proxy.core.money import NANO
from proxy.ledger.export_file import ExportFile, write_export
from proxy.ledger.export_rows import Page, Source
from proxy.ledger.issued_keys import IssuedKey, issued_key_from
from proxy.ledger.moving import fill_ledger, open_source
from proxy.ledger.open import ledger_path

_ledger = options.flag("ledger", metavar="PATH|redis://…", help="The ledger. Default: SQLite in your state folder.")
_file = click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
_TITLES = {
    "conversations": "conversations",
    "accounts": "budget accounts",
    "overrides": "caps set by an operator",
    "pauses": "paused agents",
    "sums": "rows of reports",
    "issued_keys": "issued keys",
    "audit": "audit entries",
}


class _Contents:
    """What the pages that have passed hold."""

    def __init__(self) -> None:
        self._rows: Counter[str] = Counter()
        self._keys: dict[str, IssuedKey] = {}  # by digest, each as it last stood
        self.open_nanousd = 0

    def add(self, page: Page) -> None:
        self._rows[page.kind] += len(page.rows)
        if page.kind == "open_holds":
            self.open_nanousd += sum(hold.nanousd for hold in page.rows)
        elif page.kind == "keys":
            for row in page.rows:
                key = issued_key_from(row.body)
                self._keys[key.digest] = key

    @property
    def counts(self) -> dict[str, int]:
        counts = self._rows + Counter(issued_keys=sum(bool(key.name) for key in self._keys.values()))
        return {kind: counts[kind] for kind in (*_TITLES, "open_holds")}

    def live_keys(self) -> list[IssuedKey]:
        return [key for key in self._keys.values() if key.name and key.status(time.time()) == "live"]

    def echo(self) -> None:
        counts = self.counts
        width = len(f"{max(counts.values()):,}")
        for kind, title in _TITLES.items():
            click.echo(f"  {counts[kind]:>{width},} {title}")
        if counts["open_holds"]:
            cost = money(self.open_nanousd / NANO)
            click.echo(f"Calls in flight at the export: {counts['open_holds']:,}. They count as an estimated {cost}.")


def _watched(source: Source | ExportFile, contents: _Contents, doing: str) -> Generator[Page, None, None]:
    """Its pages, under a progress bar."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(doing, total=None)
        for page in source.pages():
            contents.add(page)
            yield page
            progress.update(task, completed=source.done, total=source.total)


def _shown(ledger: str | None) -> str:
    """A Redis URL may hold a password."""
    return str(ledger_path(ledger) or "Redis")


def _may_miss(source: Source, began_at: float) -> str:
    since = f"what happened after {time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime(began_at))} UTC"
    if not source.is_snapshot:
        since += ", wholly or in part, as Redis is read a little at a time"
    return (
        f"If a proxy was running, this may miss {since}. It may also miss the call records and counts of the second "
        "before, but not their cost. To move without loss, stop every proxy first."
    )


@click.command()
@_file
@_ledger
@options.as_json
def export(file: Path, ledger: str | None, as_json: bool) -> None:
    """Write the whole ledger to a file, as a backup or to move it."""
    if str(file) == "-":
        raise click.UsageError("give a file's name; an export can't go to standard output")
    contents = _Contents()
    began_at = time.time()
    with options.explained(), open_source(ledger) as source, closing(_watched(source, contents, "Exporting")) as pages:
        write_export(file, began_at, pages)
    if as_json:
        return print_json({"exported_at": began_at, "counts": contents.counts, "may_miss": _may_miss(source, began_at)})
    click.echo(f"Exported {_shown(ledger)} to {file}:")
    contents.echo()
    click.echo(_may_miss(source, began_at))


def _opened(file: Path, stack: ExitStack) -> IO[bytes]:
    """It is read twice, so a pipe is copied first."""
    stream: IO[bytes] = stack.enter_context(click.open_file(file, "rb"))
    if stream.seekable():
        return stream
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    return copy


@click.command("import")
@_file
@_ledger
@options.as_json
def import_(file: Path, ledger: str | None, as_json: bool) -> None:
    """Fill an empty ledger from a file that `export` wrote."""
    contents = _Contents()
    with options.explained(), ExitStack() as stack:
        exported = ExportFile(_opened(file, stack), str(file))
        fill_ledger(ledger, stack.enter_context(closing(_watched(exported, contents, "Importing"))))
    keys = contents.live_keys()
    if as_json:
        live_keys = [{"name": key.name, "id": key.short_id, "agent": key.agent} for key in keys]
        return print_json({"exported_at": exported.at, "counts": contents.counts, "live_keys": live_keys})
    click.echo(f"Imported the export of {utc(exported.at)} UTC into {_shown(ledger)}:")
    contents.echo()
    _echo_keys(keys)


def _echo_keys(keys: Iterable[IssuedKey]) -> None:
    rows = [(key.name, key.short_id, key.agent, utc(key.expires_at) if key.expires_at < NEVER else "") for key in keys]
    if not rows:
        return click.echo("No issued key is live.")
    click.echo("\nThese keys are now live. If one was revoked after the export, revoke it again:")
    print_table(("NAME", "ID", "AGENT", "EXPIRES (UTC)"), rows)
