"""The guards, in the order in which they run. Each takes a run and the verdict so far, and does no I/O."""

from collections.abc import Callable

from proxy.guards import context, follow, limits, loops, notes, restarts, routing, stops, tools
from proxy.guards.verdict import Run, Verdict

Guard = Callable[[Run, Verdict], Verdict]
# These always run, so that a refused request still updates the state. The first refusal stands.
CHECKS: tuple[Guard, ...] = (
    stops.check_operator, limits.check_rate, loops.check_opening, routing.choose, follow.read_steps,
    tools.count_faulty_results, limits.count, loops.observe, restarts.check, stops.check,
)  # fmt: skip
# These run only for a request that may go on.
EDITS: tuple[Guard, ...] = (tools.mend_results, loops.nudge, limits.warn, notes.attach, context.fit)


def judge(run: Run) -> Verdict:
    verdict = Verdict(run.request, run.shared, run.state, run.rules.timeouts, refusal=run.bad_tags)
    for guard in CHECKS:
        verdict = guard(run, verdict)
    for guard in () if verdict.refusal else EDITS:
        verdict = guard(run, verdict)
    return verdict
