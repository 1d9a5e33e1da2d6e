"""What a call leaves for the next: each owner's part of the state, and marks by which to find the conversation."""

from msgspec.structs import replace

from proxy.apis.api import ConversationApi
from proxy.budget import estimate
from proxy.core.chat import Reply
from proxy.core.errors import Stopped
from proxy.engine.outcome import Attempt, Outcome
from proxy.guards import follow, limits, loops, routing, stops, tools
from proxy.guards.verdict import Run, Verdict
from proxy.ledger.contract import Save
from proxy.runs.conversation import ACTIVE_SECONDS, Mark
from proxy.runs.recognise import BY_ID, BY_RESTART
from proxy.runs.state import PromptState, State, is_format_1, pack
from proxy.runs.steps import read_action


def call(run: Run, verdict: Verdict, outcome: Outcome, now: float, *, has_left: bool) -> Save:
    conversation, state, reply, served = run.conversation, verdict.state, outcome.reply, outcome.served
    has_history = isinstance(run.request.api, ConversationApi)
    is_followed = has_history and not run.is_side_call
    status, prompt = conversation.status, run.prompt
    if type(outcome.error) is Stopped:
        status = outcome.error.code
    if reply and is_followed:
        action = read_action(reply.text, reply.calls)
        state = State(
            follow.after_reply(state.follow, reply, action, now), limits.after_reply(state.limits, outcome.findings),
            loops.after_reply(state.loop, run, reply, action), state.routing, state.stop,
        )  # fmt: skip
        if not outcome.error:
            status = "finished" if tools.is_final(reply, action, run.rules.tools) else "running"
    elif reply and run.is_new and not has_history:
        status = "finished"
    if served and not outcome.error and not run.is_side_call:
        prompt = _counted(run, verdict, served)
        state = replace(state, routing=routing.after_reply(state.routing, served.plan, is_fallback=served.is_fallback))
    if error := outcome.error or outcome.would_refuse:
        state = replace(state, stop=stops.after_call(state.stop, error, answered=outcome.has("answered")))

    marks = _reply_marks(run, reply, now) if reply and has_history else []
    restart_window = run.rules.conversation.restart_window if outcome.is_new_stop and not reply and run.steps else 0
    if restart_window:  # some frameworks answer an error by starting the task again, which would look like a new run
        marks = [Mark(BY_RESTART + conversation.opening, now + restart_window)]
    elif has_left or reply.is_empty if reply else _may_be_lost(run, outcome):
        state = replace(state, follow=follow.before_retry(state.follow))
        marks += [Mark(run.recogniser.retry_mark(), now + ACTIVE_SECONDS)] * (has_history and not run.is_named)

    conversation = replace(
        conversation, status=status, last_at=now, state=pack(state),
        burn_nanousd=int(conversation.burn_at(now)) + outcome.nanousd if status == "running" else 0,
        model=served.deployment.name if served else conversation.model or verdict.deployments[0].alias,
        as_of=max(conversation.as_of, run.now if is_followed else 0),
    )  # fmt: skip
    # A prompt that is not saved stays as it is, which matters when an earlier step's late count has just come in.
    is_unchanged = prompt is run.prompt and not is_format_1(run.conversation.state)
    twins_since = now - ACTIVE_SECONDS if restart_window else 0
    return Save(
        conversation.id, conversation, b"" if is_unchanged else pack(prompt), marks, twins_since, _accounts(run)
    )


def count(run: Run, verdict: Verdict, served: Attempt) -> Save:
    """Only the provider's count, as the rest of the state may be a later step's by now."""
    prompt = run.prompt if run.is_side_call else _counted(run, verdict, served)
    return Save(run.conversation.id, prompt=b"" if prompt is run.prompt else pack(prompt), accounts=_accounts(run))


def _accounts(run: Run) -> list[str]:
    return [cap.limit.account for cap in run.caps]


def _counted(run: Run, verdict: Verdict, served: Attempt) -> PromptState:
    will_recur = served.is_step and not verdict.notes
    return estimate.after_reply(run.prompt, served.plan.quote.prompt, served.reply, will_recur=will_recur)


def _reply_marks(run: Run, reply: Reply, now: float) -> list[Mark]:
    if run.is_named:
        lasting, brief = [run.recogniser.id_mark(id) for id in reply.references], list[str]()
    else:
        lasting, brief = run.recogniser.marks(reply, echoes_ids=bool(run.found_by and run.found_by.key[0] == BY_ID))
    expires_at = run.conversation.expires_at
    return [Mark(key, expires_at) for key in lasting] + [
        Mark(key, min(expires_at, now + ACTIVE_SECONDS)) for key in brief
    ]


def _may_be_lost(run: Run, outcome: Outcome) -> bool:
    """Whether a repeat of this unanswered request needs a mark. One that lasting marks find does not, once stopped."""
    is_barely_known = run.found_by is None or run.found_by.max_uses > 0
    return type(outcome.error) is not Stopped or (is_barely_known and not run.recogniser.is_opening)
