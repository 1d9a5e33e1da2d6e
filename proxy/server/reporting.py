"""One record of each call, for the log, the metrics, the ledger's history, alerts and the capture file."""

from proxy.apis.api import ConversationApi
from proxy.observe import capture
from proxy.server.call import Call


def report(call: Call, status: int) -> None:
    runtime, decision = call.runtime, call.decision
    decision.at, decision.status = runtime.books.ledger.now(), status
    decision.seconds = round(runtime.clock.monotonic() - call.started, 6)
    decision.overhead_seconds = round(max(0.0, decision.seconds - call.watch.waited), 6)
    if decision.outcome == "ok" and call.watch.reason == "left":
        decision.outcome = "abandoned"
    elif status == 500 and not decision.code:
        decision.outcome, decision.code = "failed", "internal_error"
    runtime.metrics.called(decision)
    runtime.log.call(decision)
    if call.conversation is None:
        runtime.history.count(decision)
        return
    balance = call.balances[decision.conversation]
    runtime.runs.called(decision, balance)
    if decision.outcome == "stopped" and decision.ends_run:
        runtime.alerts.stop(call.settings, decision, call.memory.stop, call.standing.resumes)
    if call.settings.capture and isinstance(call.api, ConversationApi):
        secrets = [*call.settings.secrets, call.caller.key]
        line = capture.line(decision, call.view, call.reply, call.standing, call.identity, secrets)
        runtime.capture.write(call.settings.capture, line)
        decision.texts = capture.step_texts(call.view, call.reply, secrets)
    runtime.history.add(decision, call.conversation.expires_at)
