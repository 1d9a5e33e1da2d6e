"""Scores the loop guard, beside rival rules, on runs labelled `healthy` or `loop` (with `loop_onset`)."""

import asyncio
import gzip
import json
import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

from proxy.apis.chat import CHAT
from proxy.policy.load import parse_policy
from proxy.replay.player import Player, replayable
from proxy.replay.recordings import recording_of
from proxy.runs.fingerprints import canonical
from proxy.runs.results import result_text
from proxy.runs.steps import steps_backwards

Pairs = list[tuple[bytes, str]]  # each step's call and result
LONG_RUN = 20


def equal_calls(count: int, pairs: Pairs) -> bool:
    return len(pairs) >= count and len({call for call, _ in pairs[-count:]}) == 1


def openhands(pairs: Pairs) -> bool:
    return (len(pairs) >= 4 and len(set(pairs[-4:])) == 1) or (len(pairs) >= 6 and pairs[-6:-2] == pairs[-4:])


RIVALS: dict[str, Callable[[Pairs], bool]] = {
    "The same call 3 times in the last 10": lambda pairs: [call for call, _ in pairs[-10:]].count(pairs[-1][0]) >= 3,
    "4 equal calls and results, or A-B three times (OpenHands)": openhands,
    "5 equal calls in a row (gemini-cli, in part)": partial(equal_calls, 5),
    "3 equal calls in a row (opencode)": partial(equal_calls, 3),
    "A cap of 20 steps": lambda pairs: len(pairs) >= 20,
}


class Run:
    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        turns = CHAT.request({"model": "m", "messages": record["messages"]}).turns
        steps = list(steps_backwards(turns))[::-1]
        self.pairs: Pairs = [
            (
                b"".join(call.name.encode() + canonical(call.arguments) for call in step.action.calls if step.action),
                "".join(map(result_text, step.results)),
            )
            for step in steps
        ]
        before = [0, *accumulate(len(turn.text) + sum(len(call.arguments) for call in turn.calls) for turn in turns)]
        self.prompt_sizes = [before[step.start] for step in steps]

    def saved(self, stopped_at: int | None) -> float:
        """The share of the prompt text that follows the loop's first stale step."""
        wasted = sum(self.prompt_sizes[self.record["loop_onset"] + 1 :])
        return 0 if stopped_at is None else min(1, sum(self.prompt_sizes[stopped_at:]) / max(1, wasted))


def rival(rule: Callable[[Pairs], bool], run: Run) -> tuple[int | None, bool]:
    return next((step for step in range(1, len(run.pairs)) if rule(run.pairs[:step])), None), False


def ours(sensitivity: str) -> Callable[[Run], tuple[int | None, bool]]:
    policy = f"{{conversation: {{max_usd: null, max_steps: null}}, loops: {{sensitivity: {sensitivity}}}}}"
    player = Player(replayable(parse_policy(policy.encode())), 0)
    runner = asyncio.Runner()

    def verdict(run: Run) -> tuple[int | None, bool]:
        result = runner.run(player.play(recording_of(run.record, 0)))
        return result.stopped_at, result.nudges > 0

    return verdict


def main(path: str) -> None:
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        runs = [Run(record) for record in map(json.loads, file) if record["label"] in ("healthy", "loop")]
    healthy = [run for run in runs if run.record["label"] == "healthy"]
    loops = [run for run in runs if run.record["label"] == "loop"]
    long = [run for run in healthy if len(run.pairs) >= LONG_RUN]
    print(f"{len(healthy)} healthy runs ({len(long)} of {LONG_RUN} steps or more), {len(loops)} loops\n")
    print(
        "| Rule | Loops caught | Saved | Healthy stopped | Long healthy stopped | Healthy nudged |\n|---"
        + "|---:" * 5
        + "|"
    )
    rules = {f"loopfuse, {level}": ours(level) for level in ("low", "normal", "high")}
    for name, rule in (rules | {name: partial(rival, rule) for name, rule in RIVALS.items()}).items():
        verdicts = {run: rule(run) for run in runs}
        stopped = [
            sum(verdicts[run][0] is not None for run in group) / max(1, len(group)) for group in (loops, healthy, long)
        ]
        saved = sum(run.saved(verdicts[run][0]) for run in loops) / max(1, len(loops))
        nudged = f"{sum(verdicts[run][1] for run in healthy) / max(1, len(healthy)):.1%}" if name in rules else ""
        print(f"| {name} | {stopped[0]:.1%} | {saved:.1%} | {stopped[1]:.2%} | {stopped[2]:.2%} | {nudged} |")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit("usage: bench/loops FILE")
