"""`loopfuse report`."""

import csv
import sys
from typing import Any

import click

from proxy.cli.remote import Remote, money, print_json, print_table, remote_command

_TIMES = ("mean_seconds", "p95_seconds")
_FIGURES = ("calls", "success_rate", "input_tokens", "output_tokens", "cost_usd", *_TIMES, "stops")


@remote_command
@click.option("--by", type=click.Choice(["day", "model", "agent"]), default="day", show_default=True)
@click.option(
    "--days", default=30, type=click.IntRange(1, 400), show_default=True, help="How far back, today included."
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def report(remote: Remote, as_json: bool, by: str, days: int, as_csv: bool) -> None:
    """Calls, cost, latency and stops, and the month's projection."""
    if as_json and as_csv:
        raise click.UsageError("choose --json or --csv")
    answer = remote.ask("GET", "report", by=by, days=days)
    if as_json:
        print_json(answer)
    elif as_csv:
        writer = csv.writer(sys.stdout)
        writer.writerow((by, *_FIGURES))
        writer.writerows((_inert(row[by]), *(_plain(row[name]) for name in _FIGURES)) for row in answer["rows"])
    else:
        rows = [_cells(row[by], row) for row in answer["rows"]] + [_cells("total", answer["total"])]
        print_table((by.upper(), ">CALLS", ">OK", ">IN", ">OUT", ">COST", ">MEAN", ">P95", ">STOPS"), rows)
        spent, projected = money(answer["month_to_date_usd"]), money(answer["month_projection_usd"])
        click.echo(f"This month: {spent} so far, {projected} projected.")


def _inert(text: str) -> str:
    """Callers choose model names. A spreadsheet must not run one, even where it splits cells at semicolons."""
    text = text.replace(";", ";'")
    return f"'{text}" if text.lstrip()[:1] in tuple('=+-@＝＋－＠"') else text


def _plain(number: float | None) -> str:
    return "" if number is None else f"{number:.9f}".rstrip("0").rstrip(".")


def _cells(name: str, row: Any) -> tuple[str, ...]:
    times = ("" if row[key] is None else f"{row[key]:.2f}s" for key in _TIMES)
    rate = "" if row["success_rate"] is None else f"{row['success_rate']:.1%}"
    tokens = f"{row['input_tokens']:,}", f"{row['output_tokens']:,}"
    return name, f"{row['calls']:,}", rate, *tokens, money(row["cost_usd"]), *times, f"{row['stops']:,}"
