"""A request on its way out, and the models that can take it."""

from dataclasses import dataclass, field

from proxy.apis.view import View
from proxy.guards import context
from proxy.guards.bounds import Prompt
from proxy.guards.budget import LEAST_USEFUL_TOKENS
from proxy.policy.schema import Context
from proxy.refusal import Refusal
from proxy.upstream.targets import Target

_ROOM_FOR_REPLY = 4096


@dataclass(slots=True)
class Shape:
    view: View
    prompt: Prompt
    trimmed: bool = False


@dataclass
class Draft:
    view: View
    targets: list[Target]
    context: Context
    is_step: bool = True  # not a call of our own, such as a re-ask or a digest
    will_recur: bool = True  # the next request should start with this one
    holds_back: bool = False  # a stream is read whole before the client sees any of it
    least_tokens: int = LEAST_USEFUL_TOKENS
    _shapes: dict[Target | None, Shape] = field(default_factory=dict)

    def shape(self, target: Target) -> Shape:
        """The request as this model gets it."""
        room = window_room(self.view, target, self.context)
        key = target if room else None
        if key not in self._shapes:
            trimmed = context.trim(self.view, room) if room else None
            view = trimmed.view if trimmed else self.view
            self._shapes[key] = Shape(view, Prompt(view), bool(trimmed))
        return self._shapes[key]

    def shrink(self, target: Target, stated_window: int | None) -> bool:
        """After the provider has said that it is too long. False if it can't be made shorter."""
        tokens = context.estimated_tokens(self.shape(target).view)
        aim = min(tokens * 2 // 3, (stated_window or tokens) * 3 // 4)
        for size in (aim, tokens - 1):
            try:
                trimmed = context.trim(
                    self.view, context.Room(size, None, self.context.keep_steps, "context.on_overflow")
                )
            except Refusal:
                continue
            if trimmed:
                self.view, self._shapes = trimmed.view, {}
                return True
        return False

    def can_serve(self, fallback: Target) -> bool:
        view, model = self.view, fallback.settings
        if (view.tools and not model.tools) or (view.media.images and not model.images):
            return False
        if view.choices > 1 and not fallback.endpoint.dialect.many_choices:
            return False
        if fallback.window is None or view.api.takes_batches:
            return True
        try:
            return self.shape(fallback).prompt.likely_tokens <= fallback.window
        except Refusal:
            return False


def window_room(view: View, target: Target, rules: Context) -> context.Room | None:
    if not rules.fit_window or target.window is None:
        return None
    reply = min(view.limit or _ROOM_FOR_REPLY, target.window // 2)
    return context.Room(target.window - reply, None, rules.keep_steps, "context.fit_window")
