"""Tool hygiene: faults in calls and results are always counted, and mended when the policy asks."""

from msgspec import Struct
from msgspec.structs import replace

from proxy.apis.api import ConversationApi
from proxy.core.actions import GuardAction
from proxy.core.chat import Reply, Turn
from proxy.guards.call_faults import call_fault
from proxy.guards.limits import is_too_early_to_answer
from proxy.guards.verdict import Run, Verdict
from proxy.policy.schema import Tools
from proxy.runs.results import result_text
from proxy.runs.steps import ACTION, OBSERVATION, Action, read_action

OVERSIZED_CHARS = 100_000  # counted as oversized when the policy sets no size
EMPTY_RESULT = "[The tool ran and returned nothing.]"
_TOO_EARLY = "It is too early for a final answer. Use your tools to check your work first."
_NOTHING = frozenset({"", "null", "None", "undefined"})


def shortened(text: str, size: int) -> str:
    kept = max(0, size - 50) // 2
    return f"{text[:kept]}\n[… {len(text) - 2 * kept} characters left out …]\n{text[len(text) - kept :]}"


def count_faulty_results(run: Run, verdict: Verdict) -> Verdict:
    for turn in verdict.step.results if verdict.step else ():
        if len(turn.text) > (run.rules.tools.max_result_chars or OVERSIZED_CHARS):
            verdict = verdict.found("oversized_result")
        elif _is_empty(turn):
            verdict = verdict.found("empty_result")
    return verdict


def _is_empty(turn: Turn) -> bool:
    return len(turn.text) < 40 and not turn.media and result_text(turn) in _NOTHING


def mend_results(run: Run, verdict: Verdict) -> Verdict:
    """Older results are mended as they were when new, so that prompt caches survive."""
    rules, request, api = run.rules.tools, verdict.request, verdict.request.api
    if (rules.empty_results == "count" and not rules.max_result_chars) or not isinstance(api, ConversationApi):
        return verdict
    cut, marked, fixed = {}, {}, api.fixed_results(request)
    for index, turn in enumerate(request.turns):
        if index in fixed or not (turn.role == "tool" or (turn.role == "user" and OBSERVATION.match(turn.text))):
            continue
        if rules.max_result_chars and len(turn.text) > rules.max_result_chars:
            cut[index] = shortened(turn.text, rules.max_result_chars)
        elif rules.empty_results == "mark" and _is_empty(turn):
            marked[index] = f"{turn.text.strip()} {EMPTY_RESULT}".strip()
    if cut or marked:
        verdict = replace(verdict, request=api.with_results(request, cut | marked))
    verdict = verdict.acted("result-cut") if cut else verdict
    return verdict.acted("result-marked") if marked else verdict


def holds_streams_back(run: Run, verdict: Verdict) -> bool:
    """Whether a reply may have to be changed after it is complete."""
    rules = run.rules.tools
    checks = rules.invalid_calls == "reask" if run.request.tools else rules.invented_observations == "cut"
    return checks or is_too_early_to_answer(run, verdict)


class Review(Struct, frozen=True):
    """The faults of a complete reply, and what the policy wants done about them."""

    findings: tuple[str, ...] = ()
    reask: GuardAction | None = None
    complaint: str = ""  # what to tell the model then


def review(run: Run, verdict: Verdict, reply: Reply) -> Review:
    request, rules = run.request, run.rules.tools
    findings = () if invented_observation(reply) is None else ("invented_observation",)
    result = Review(findings)
    if fault := call_fault(request, reply):
        reask = GuardAction("reasked", "tools.invalid_calls") if rules.invalid_calls == "reask" else None
        result = Review((*findings, fault[0]), reask, f"Your last reply was not used. {fault[1]} Try again.")
    elif (
        is_too_early_to_answer(run, verdict)
        and (request.tools or any(marker in reply.text for marker in rules.final_markers))
        and is_final(reply, read_action(reply.text, reply.calls), rules)
    ):
        result = Review((*findings, "early_answer"), GuardAction("reasked", "tools.min_steps"), _TOO_EARLY)
    # We read only the first of several choices. A provider that keeps the conversation has stored the faulty call.
    is_kept = request.stored_conversation or (
        request.references and isinstance(request.api, ConversationApi) and request.api.is_pinned(request)
    )
    return Review(result.findings) if request.choices > 1 or is_kept else result


def cut_at(run: Run, reply: Reply) -> int | None:
    """Where the policy wants an invented observation cut off."""
    wanted = run.rules.tools.invented_observations == "cut" and run.request.choices == 1
    return invented_observation(reply) if wanted else None


def invented_observation(reply: Reply) -> int | None:
    """Where the model began to write its tool's answer for it."""
    action = None if reply.calls else ACTION.search(reply.text)
    observed = action and OBSERVATION.search(reply.text, action.end())
    return observed.start() if observed else None


def is_final(reply: Reply, action: Action, rules: Tools) -> bool:
    if reply.calls:
        return any(f"{call.name}(" in rules.final_markers or call.name in rules.final_markers for call in reply.calls)
    text = reply.text[: invented_observation(reply)]
    return any(marker in text for marker in rules.final_markers) or (
        action.is_speech and bool(text.strip()) and not reply.truncated
    )
