"""The connection to upstreams, and the one place where headers cross."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from proxy.budget.charge import Billing
from proxy.core.json import MAX_BODY_BYTES
from proxy.policy.models import Upstream
from proxy.upstream.failures import Failure, Kind

CONNECTION_ERRORS = (aiohttp.ClientError, OSError)
_UNSENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
)
_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te", "trailer"}
    | {"transfer-encoding", "upgrade", "content-length", "content-encoding"}
)
_CREDENTIALS = frozenset(
    {"authorization", "x-api-key", "api-key", "x-goog-api-key", "openai-organization", "openai-project"}
)
_NOT_SENT = _HOP_BY_HOP | {"host", "accept-encoding", "cookie", "expect", "x-conversation-id", "origin"}
_SENT_ANYWHERE = frozenset({"accept", "content-type", "user-agent", "anthropic-version", "anthropic-beta"})
_NOT_RETURNED = _HOP_BY_HOP | {"set-cookie", "date", "server", "alt-svc", "strict-transport-security", "location"}
_REQUEST_IDS = ("x-request-id", "request-id", "apim-request-id", "x-generation-id", "mistral-correlation-id")
_PLAIN_ID = re.compile(r"[!-~]{1,200}")


def new_session() -> aiohttp.ClientSession:
    # Idle connections close before the common five seconds of servers, or we would send calls into closing sockets.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
    return aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar(), timeout=aiohttp.ClientTimeout()
    )


def request_headers(
    incoming: Iterable[tuple[str, str]], upstream: Upstream, *, own_upstream: bool, callers_key: str | None, api: str
) -> CIMultiDict[str]:
    """`own_upstream`: it serves the model that the caller asked for. `callers_key`: a key that may go there."""
    passes_key = own_upstream and upstream.key is None and callers_key is not None
    headers: CIMultiDict[str] = CIMultiDict()
    for name, value in incoming:
        lower = name.lower()
        if lower in _CREDENTIALS:
            # Only the key that budgets go by: with two, a caller could be billed under one and capped under the other.
            if passes_key and (lower.startswith("openai-") or value.split(None, 1)[-1:] == [callers_key]):
                headers.add(name, value)
        elif lower in _SENT_ANYWHERE or (
            own_upstream and lower not in _NOT_SENT and not lower.startswith(("x-loopfuse-", "sec-"))
        ):
            headers.add(name, value)
    if upstream.key:
        if upstream.dialect.key_header == "api-key":
            headers["api-key"] = upstream.key
        elif api != "messages" or upstream.dialect.catalog != "anthropic":
            headers["Authorization"] = f"Bearer {upstream.key}"
        if api == "messages":
            headers["x-api-key"] = upstream.key
    elif passes_key and callers_key and upstream.dialect.key_header == "api-key":
        if callers_key.count(".") != 2:  # a JSON web token, from Entra ID, stays a bearer token
            headers.popall("Authorization", None)
            headers["api-key"] = callers_key
    elif passes_key and "api-key" in headers and "Authorization" not in headers:
        headers["Authorization"] = f"Bearer {headers.pop('api-key')}"
    headers.update(upstream.headers)
    return headers


def reply_headers(received: Mapping[str, str], secrets: Iterable[str]) -> CIMultiDict[str]:
    headers: CIMultiDict[str] = CIMultiDict()
    for name, value in received.items():
        lower = name.lower()
        if lower not in _NOT_RETURNED and not lower.startswith(("x-loopfuse-", "access-control-")):
            headers.add(name, value)
    for secret in secrets:
        for name in [name for name, value in headers.items() if secret in value]:
            headers.popall(name, None)
    return headers


def request_id(received: Mapping[str, str]) -> str:
    """The provider's own name for a request, by which its invoices and its support know it."""
    for name in _REQUEST_IDS:
        if (id := received.get(name)) and _PLAIN_ID.fullmatch(id):
            return id
    return ""


@lru_cache(maxsize=64)
def _parsed(url: str) -> URL:
    return URL(url, encoded=True)


@lru_cache(maxsize=64)
def _timeout(connect: float | None) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(connect=connect)


async def send(
    session: aiohttp.ClientSession,
    method: str,
    upstream: Upstream,
    url: str,
    headers: CIMultiDict[str],
    body: object,
    connect_timeout: float | None,
) -> aiohttp.ClientResponse:
    return await session.request(
        method,
        _parsed(url),
        data=body,
        headers=headers,
        allow_redirects=False,
        ssl=upstream.tls,
        proxy=upstream.proxy,
        timeout=_timeout(connect_timeout),
    )


async def read_body(response: aiohttp.ClientResponse, most: int = MAX_BODY_BYTES) -> bytes | None:
    """None if it is larger than `most`."""
    content, parts, size = response.content, [], 0
    while not content.at_eof():
        parts.append(await content.readany())
        if (size := size + len(parts[-1])) > most:
            return None
    return b"".join(parts)


def finish(response: aiohttp.ClientResponse) -> None:
    """Keeps the connection if the reply was read whole. Closing it in mid-reply tells the provider to stop."""
    if response.content.at_eof():
        response.release()
    else:
        response.close()


def connection_failure(error: Exception, upstream: Upstream, billing: Billing) -> Failure:
    """The error's own text is left out, as it may hold a URL or a proxy's password."""
    name = type(error).__name__
    if isinstance(error, _UNSENT):
        fix = "that it is running, and its base_url or --upstream"
        if isinstance(error, aiohttp.ClientSSLError):
            fix = (
                "its ca_file" if isinstance(error, aiohttp.ClientConnectorCertificateError) else "whether it is http://"
            )
        message = f"loopfuse could not connect to the upstream '{upstream.name}' ({name}). Check {fix}."
        failure = Failure(Kind.CONNECT, 502, message)
        failure.timed_out = isinstance(error, aiohttp.ConnectionTimeoutError)
        return failure
    message = f"The connection to the upstream '{upstream.name}' broke before its reply was complete ({name})."
    return Failure(Kind.BROKEN, 502, message, billing=billing)


def overdue(upstream: Upstream, billing: Billing) -> Failure:
    message = f"The upstream '{upstream.name}' did not answer in time. See timeouts in the policy."
    return Failure(Kind.TIMEOUT, 504, message, billing=billing)
