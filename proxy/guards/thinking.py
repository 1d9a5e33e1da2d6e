"""Some models sign their thinking over all that came before it, and refuse it after any other history.

So once we have edited a thread, thinking is sent back only after the history that the model had seen when it wrote it.
"""

from collections.abc import Container
from zlib import crc32

from msgspec import Raw

from proxy.apis.api import ConversationApi
from proxy.apis.request import Request
from proxy.core.json import Json
from proxy.guards.verdict import Run
from proxy.policy.claude import claude_version
from proxy.policy.models import Deployment
from proxy.runs.state import ThinkingState

_FIRST_TO_SIGN = (5, 1)  # others that do are known by their refusal
_HASH_BYTES = 4
_MOST_KEPT = 2000  # then all thinking so far is let go at once


def for_sending(run: Run, request: Request, deployment: Deployment, *, was_refused: bool) -> Request:
    """Without the thinking that the model would refuse."""
    known = run.state.thinking.prefixes
    if was_refused:
        seen = set[bytes]()
    elif known is not None:
        seen = {known[at : at + _HASH_BYTES] for at in range(0, len(known), _HASH_BYTES)}
    elif _signs(deployment) and _is_edited(run, request):
        seen = set(_walk(run.request)[0])
    else:
        return request
    bare = _walk(request, seen)[1]
    if not bare or not isinstance(request.api, ConversationApi):
        return request
    items: list[Json | Raw] = [bare.get(at, item) for at, item in enumerate(request.history.items)]
    return request.api.with_history(request, items)


def may_be_our_doing(run: Run, request: Request, deployment: Deployment) -> bool:
    """Of refused thinking. Where this thread has had no reply yet, it may continue another that we edited."""
    routing = run.state.routing
    is_foreign = routing.mixed or routing.upstream != deployment.upstream.name
    return run.state.thinking.edited or is_foreign or _is_edited(run, request)


def after_reply(run: Run, sent: Request, deployment: Deployment, *, dropped: bool) -> ThinkingState:
    state = run.state.thinking
    edited = state.edited or _is_edited(run, sent)
    if state.prefixes is None and not dropped and not (edited and _signs(deployment)):
        return ThinkingState(edited)
    prefixes = _walk(sent)[0]
    return ThinkingState(edited, b"".join(prefixes if len(prefixes) <= _MOST_KEPT else ()))


def _signs(deployment: Deployment) -> bool:
    return (claude_version(deployment.name) or (0, 0)) >= _FIRST_TO_SIGN


def _is_edited(run: Run, request: Request) -> bool:
    field = request.api.history_field
    return request is not run.request and request.body.parts.get(field) != run.request.body.parts.get(field)


def _walk(request: Request, seen: Container[bytes] | None = None) -> tuple[list[bytes], dict[int, Json]]:
    """(a hash of what comes before each thinking that stays, and before the reply; the items that lose theirs)

    It covers only what an edit of ours can change, so a client may move its cache marks.
    """
    api, history = request.api, request.history.values()
    if not isinstance(api, ConversationApi):
        return [], {}
    prefixes, bare, running = [], {}, 0
    for turn in request.turns:
        if turn.role == "assistant":
            prefix, item = running.to_bytes(_HASH_BYTES), api.without_thinking(history[turn.item])
            keeps = item is not None and (seen is None or prefix in seen)
            if keeps:
                prefixes.append(prefix)
            elif item is not None:
                bare[turn.item] = item
            running = crc32(b"thought" if keeps else b"spoke", running)
        elif turn.role != "system":
            running = crc32(f"{turn.role} {turn.call_id} {turn.text}".encode(), running)
    return [*prefixes, running.to_bytes(_HASH_BYTES)], bare
