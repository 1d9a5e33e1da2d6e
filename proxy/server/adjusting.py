"""What we add to a request for one upstream, and how that changes when it is refused: it must never fail a call."""

from copy import copy

from proxy.apis.api import Sending
from proxy.apis.chat import CHAT
from proxy.server.call import Call
from proxy.server.draft import Draft
from proxy.server.holding import Ticket
from proxy.upstream.failures import Failure, Kind, numbers_in
from proxy.upstream.quirks import Quirks
from proxy.upstream.targets import Target

_MOST_ADJUSTMENTS = 6
_UNLIMITED = 10**9


class Adjustments:
    def __init__(self, call: Call, draft: Draft) -> None:
        self._call, self._draft = call, draft
        self._guesses: dict[Target, Quirks] = {}  # an error may only be quoting the request, so each must prove itself
        self._lowered: dict[Target, int] = {}
        self._done: list[str] = []

    def _quirks(self, target: Target) -> Quirks:
        return self._guesses.get(target) or self._call.runtime.health.model(target).quirks

    def sending(self, ticket: Ticket) -> Sending:
        call, target, view = self._call, ticket.target, ticket.shape.view
        dialect, memory, quirks = target.endpoint.dialect, call.memory, self._quirks(target)
        limit: int | None = ticket.output_tokens
        if limit == view.limit or (view.limit is None and ticket.output_tokens >= ticket.plan.quote.ceiling):
            limit = None
        elif view.limit is None:
            limit = min(ticket.output_tokens, quirks.most_output or _UNLIMITED, self._lowered.get(target, _UNLIMITED))
        foreign = target.endpoint is not call.home or memory.mixed or memory.upstream not in ("", target.endpoint.name)
        return Sending(
            target.name,
            dialect,
            limit,
            quirks.limit_field or dialect.limit_field,
            ask_usage=dialect.asks_stream_usage and not quirks.refuses_stream_options,
            foreign=foreign and not call.is_shadow,
            verbatim=call.is_shadow,
        )

    def worked(self, target: Target) -> None:
        if target in self._guesses:
            self._call.runtime.health.model(target).quirks = self._guesses[target]

    def try_another(self, ticket: Ticket, sending: Sending, failure: Failure) -> bool:
        """Whether the request could be changed in a way that may pass."""
        if len(self._done) >= _MOST_ADJUSTMENTS or failure.billing == "hold":
            return False
        quirks = copy(self._quirks(ticket.target))
        if change := self._own_addition(ticket, sending, failure, quirks):
            self._guesses[ticket.target] = quirks
        elif self._trims(ticket.target, failure):
            change = "trim"
        else:
            return False
        self._done.append(change)
        return True

    def _own_addition(self, ticket: Ticket, sending: Sending, failure: Failure, quirks: Quirks) -> str | None:
        view, field = ticket.shape.view, sending.limit_field
        added_options = view.stream and sending.ask_usage and "stream_options" not in view.body
        if added_options and quirks.learn_stream_options(failure):
            return "options"
        chose_field = view.api is CHAT and not sending.verbatim and view.body.get(field) is None
        is_suspect = (sending.limit or view.limit) and field in failure.text and "field" not in self._done
        if chose_field and is_suspect and quirks.learn_field(failure, field):
            return "field"
        added_limit = sending.limit if view.limit is None else None
        if added_limit and (lower := quirks.lower_limit(failure, added_limit, ticket.shape.prompt.likely_tokens)):
            self._lowered[ticket.target] = lower
            return "limit"
        return None

    def _trims(self, target: Target, failure: Failure) -> bool:
        call = self._call
        if failure.kind != Kind.OVERFLOW or call.rules.context.on_overflow != "trim" or "trim" in self._done:
            return False
        stated_window = min((number for number in numbers_in(failure) if number >= 1000), default=None)
        if call.is_shadow or self._draft.shrink(target, stated_window):
            call.act("trimmed", "context.on_overflow")
            return not call.is_shadow
        return False
