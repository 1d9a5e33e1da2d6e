"""Who is calling, and under whose limits."""

import string
from collections.abc import Sequence
from urllib.parse import quote

from aiohttp import web
from msgspec.structs import replace
from multidict import CIMultiDict, CIMultiDictProxy

from proxy.apis.wire import Wire
from proxy.core.errors import KeyRefused, Refusal
from proxy.core.header_text import readable_headers
from proxy.core.tags import KEY
from proxy.ledger.contract import LedgerUnavailable
from proxy.ledger.issued_keys import IssuedKey
from proxy.ledger.keyring import Keyring
from proxy.policy.caller import Caller
from proxy.policy.settings import AgentKey, Settings, key_digest
from proxy.runs import tags

_WHY = {"expired": "This agent key has expired.", "revoked": "This agent key was revoked."}


def authenticate(
    request: web.BaseRequest, agent_name: str | None, settings: Settings, keyring: Keyring, now: float, api: Wire
) -> Caller:
    """`agent_name` is the one in the URL."""
    headers = _with_tags_joined(readable_headers(request.headers))
    if settings.holds_keys and ("Origin" in headers or "Sec-Fetch-Site" in headers):
        message = "This proxy holds provider keys, so it takes no calls from web pages."
        raise Refusal("browser_refused", message, status=403)
    query = _query(request)
    if query and api.takes_key_in_query:
        headers, query = api.with_key_in_header(headers, query)
    keys = api.keys_in(headers)
    if settings.needs_keys:
        caller = _with_agent_key(keys, settings, keyring, now)
        if agent_name not in (None, caller.profile.name):
            raise Refusal("wrong_agent", "This key belongs to another agent than the one in the URL.", status=403)
        return replace(caller, headers=headers, query=query)
    if agent_name is not None and agent_name not in settings.agents:
        raise Refusal("unknown_agent", "The policy has no agent of that name under agents.", limit="agents", status=404)
    profile = settings.agents[agent_name] if agent_name else settings.default
    return Caller(settings, profile, key=keys[0] if keys else "", headers=headers, query=query)


def _with_tags_joined(headers: CIMultiDictProxy[str]) -> CIMultiDictProxy[str]:
    """A gateway may add a header of tags beside the client's."""
    lines = headers.getall(tags.HEADER, ())
    if len(lines) <= 1:
        return headers
    joined = CIMultiDict(headers)
    joined[tags.HEADER] = ",".join(lines)
    return CIMultiDictProxy(joined)


def _query(request: web.BaseRequest) -> str:
    """As it came, but with any byte that is not ASCII escaped."""
    query = request.rel_url.raw_query_string
    return query if query.isascii() else quote(query, safe=string.punctuation, errors="surrogateescape")


def _with_agent_key(keys: Sequence[str], settings: Settings, keyring: Keyring, now: float) -> Caller:
    """The caller of the first of the keys that is a live agent key."""
    refusal = None
    for key in keys:
        digest = key_digest(key)
        try:
            if listed := settings.by_key.get(digest):
                return _with_listed_key(key, listed, settings, now)
            if issued := keyring.by_digest.get(digest):
                caller = _with_issued_key(key, issued, settings, now)
                keyring.note_use(digest, now)
                return caller
        except KeyRefused as error:
            refusal = error
    if refusal is None and settings.issuing_agents and not keyring.has_been_read:
        raise LedgerUnavailable(TimeoutError())
    message = "This proxy needs one of its agent keys, not a provider's key."
    raise refusal or Refusal("invalid_api_key", message, status=401)


def _with_listed_key(key: str, listed: AgentKey, settings: Settings, now: float) -> Caller:
    if now >= listed.expires_at:
        raise KeyRefused(_WHY["expired"], key_name=listed.name)
    return Caller(settings, listed.profile, key, is_verified=True, key_tags=listed.tags, key_name=listed.name)


def _with_issued_key(key: str, issued: IssuedKey, settings: Settings, now: float) -> Caller:
    profile = settings.issuing_agents.get(issued.agent)
    status = issued.status(now)
    if status != "live" or profile is None:
        why = _WHY.get(status, "This key's agent no longer takes issued keys.")
        raise KeyRefused(why, key_name=issued.name, key_id=issued.short_id)
    tags = {**issued.tags, KEY: issued.name}
    return Caller(settings, profile, key, is_verified=True, key_tags=tags, key_name=issued.name, key_id=issued.short_id)
