"""Choosing a model for an alias such as `auto`."""

from collections.abc import Sequence

from proxy.apis.view import View
from proxy.conversation.memory import Memory
from proxy.guards.context import estimated_tokens
from proxy.policy.schema import Route


def choose_route(view: View, routes: Sequence[Route], memory: Memory) -> Route | None:
    """The conversation keeps its first choice for as long as the policy offers it."""
    offered = [route for route in routes if route.alias == view.model]
    if not offered:
        return None
    route = next((route for route in offered if route.model == memory.route), None)
    route = route or next(route for route in offered if _matches(route, view))
    memory.route = route.model
    return route


def _matches(route: Route, view: View) -> bool:
    if route.tools not in (None, bool(view.tools)) or route.images not in (None, bool(view.media.images)):
        return False
    if route.min_input_tokens or route.max_input_tokens:
        tokens = estimated_tokens(view)
        if not (route.min_input_tokens or 0) <= tokens <= (route.max_input_tokens or tokens):
            return False
    task = next((turn.text for turn in view.turns if turn.role == "user"), "").casefold()
    return not route.keywords or any(_has_word(task, word.casefold()) for word in route.keywords)


def _has_word(text: str, word: str) -> bool:
    """At the start of a word, so that "test" finds "tests" but not "latest". Scripts without spaces match anywhere."""
    at = text.find(word)
    while at > 0 and word.isascii() and text[at - 1].isascii() and text[at - 1].isalnum():
        at = text.find(word, at + 1)
    return at >= 0
