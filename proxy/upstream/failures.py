"""What went wrong upstream, whether trying again can help, and whether the provider may have billed the attempt."""

import re
from collections.abc import Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from enum import StrEnum
from typing import Any

from proxy.budget.charge import Billing
from proxy.core.errors import CallError
from proxy.core.json import Json, as_dict, as_dicts, as_json_text, encode, parse_reply

MAX_ERROR_BYTES = 256_000


class Kind(StrEnum):
    RATE_LIMITED = "rate_limited"  # waiting helps
    QUOTA = "quota"  # it doesn't
    TOO_BIG = "too_big"  # for the per-minute limit, so no wait is long enough
    SERVER_ERROR = "server_error"
    TIMEOUT = "timeout"
    CONNECT = "connect_error"
    BROKEN = "broken_reply"
    OVERFLOW = "context_overflow"
    REFUSED = "refused"


TRANSIENT = frozenset({Kind.SERVER_ERROR, Kind.TIMEOUT, Kind.CONNECT, Kind.BROKEN})


class Failure(CallError):
    """Of one attempt."""

    outcome = "failed"

    def __init__(
        self, kind: Kind, status: int, message: str, *, billing: Billing = "nothing", code: str = "",
        body: bytes | None = None, headers: Mapping[str, str] | None = None, wait: float | None = None, text: str = "",
    ) -> None:  # fmt: skip
        super().__init__(code or f"upstream_{kind.removesuffix('_error')}", message, status=status, retry_after=wait)
        self.kind, self.billing, self.headers = kind, billing, headers or {}
        self.body = body  # the provider's own, where a client can read it
        self.text = text  # the whole error in lower case, to look for causes in
        self.original: Json | None = None  # the provider's error object
        self.events = b""  # if it came in a stream: what the client has not seen of that, up to its end
        self.may_clear = kind in TRANSIENT or kind == Kind.RATE_LIMITED  # on another try at the same deployment
        self.timed_out = kind == Kind.TIMEOUT  # by a timeout of the caller's

    @property
    def may_be_local(self) -> bool:
        """A refusal that another deployment may not share: a bad key, a blocked region, a wrong name."""
        return self.kind == Kind.REFUSED and self.status in (401, 403, 404) and self.billing == "nothing"

    @property
    def blames_upstream(self) -> bool:
        return self.kind in TRANSIENT and self.status >= 500


_QUOTA = re.compile(
    r"insufficient_quota|credit_balance|(?:usage|spend)_limit_(?:exceeded|reached)|billing_error|per ?day"
)
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|prompt is too long|exceeds? (?:the )?context"
    r"|exceeds the maximum number of tokens|too large for model"
)
_LIMIT_FIELD = re.compile(r"max_(?:completion_|output_|new_)?tokens|maxoutputtokens|in the completion")
_WRONG_FIELD = re.compile(
    r"unsupported.parameter|not supported|extra_forbidden|unknown (?:field|name|param)|unrecognized"
)
_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,12})?) ?(ms|h|m|s)")
_TRY_AGAIN = re.compile(r"(?:try again|retry) (?:in|after) ((?:\d{1,9}(?:\.\d{1,12})? ?(?:ms|h|m|s)){1,4})")
# For an error that has only a code or a type. The first match wins.
_STATUS_BY_NAME = {
    "rate_?limit|slow_down|too_many_requests|resource_exhausted|quota|credit_balance|(usage|spend)_limit": 429,
    "billing": 402,
    "overloaded": 529,
    "authentication": 401,
    "permission": 403,
    "invalid|bad_?request|policy|content_filter|image|unsupported|not_?found|too_large": 400,
    "server|internal|api_?error|time_?out|timed_out|unavailable|capacity|busy|stream|provider|connect|network": 502,
}
_NEVER_CLEARS = (501, 505)
_LONGEST_WAIT = 30 * 86400


def from_response(status: int, raw: bytes, headers: Mapping[str, str], now: float) -> Failure:
    parsed = parse_reply(raw)
    body = as_dict(parsed[0] if type(parsed) is list and parsed else parsed)
    error = body.get("error", body)
    if 300 <= status < 400:
        message = "The upstream answered with a redirect, which is never followed. Check its base_url."
        return Failure(Kind.REFUSED, 502, message)
    if not body:
        error = f"The upstream answered with HTTP status {status} and a body that is not a JSON error."
        error += " Check its base_url, which usually ends in /v1." * (status in (404, 405))
    failure = _classify(status, as_dict(error) or {"message": error or ""}, headers, now, raw if body else None)
    failure.original = (as_dict(error) or {"message": failure.message}) if body else None
    return failure


def from_error_in_reply(error: Json, now: float, headers: Mapping[str, str] | None = None) -> Failure:
    """Under status 200, so generation may have begun. Only a refusal that we know is taken to be free."""
    status = _status_of(error)
    # Providers keep adding reasons to refuse, so a name that we don't know is final.
    failure = _classify(status or 400, error, {}, now, encode({"error": error}))
    failure.original, failure.headers = error, headers or {}
    if failure.kind in TRANSIENT or (status is None and failure.kind == Kind.REFUSED):
        failure.billing = "estimate"
    return failure


def _status_of(error: Json) -> int | None:
    """That its code or type stands for. An error with no name at all is a fault of the server."""
    given = (error.get(field) for field in ("code", "status", "status_code", "type"))
    names = [str(name)[:100].lower() for name in given if type(name) in (str, int)]
    if status := next((name for name in names if re.fullmatch("[45][0-9][0-9]", name)), None):
        return int(status)
    words = " ".join(name for name in names if re.search("[a-z]", name) and not re.match("error$|unknown", name))
    unknown = None if words or _OVERFLOW.search(as_json_text(error.get("message"))[:8000].lower()) else 502
    return next((status for pattern, status in _STATUS_BY_NAME.items() if re.search(pattern, words)), unknown)


def _classify(status: int, error: Json, headers: Mapping[str, str], now: float, body: bytes | None) -> Failure:
    text = as_json_text(error)[:8000].lower()
    wait = _asked_wait(headers, error, text, now) if status in (402, 408, 409, 429) or status >= 500 else None
    if status == 402:
        kind = Kind.QUOTA if wait is None else Kind.RATE_LIMITED
    elif status in (413, 429) and "request too large" in text:
        kind = Kind.TOO_BIG
    elif status == 429:
        clears = not _QUOTA.search(text) or ("per day" in text and wait is not None)
        kind = Kind.RATE_LIMITED if clears else Kind.QUOTA
        wait = _reset_wait(headers, now) if wait is None and clears else wait
    elif _OVERFLOW.search(text):
        kind = Kind.OVERFLOW
    elif status in (408, 409) or status >= 500 or headers.get("x-should-retry") == "true":
        kind = Kind.SERVER_ERROR
    else:
        kind = Kind.QUOTA if status == 400 and re.search("usage limits|credit balance", text) else Kind.REFUSED
    message = as_json_text(error.get("message"))[:2000]
    failure = Failure(kind, status, message, body=body, headers=headers, wait=wait, text=text)
    failure.may_clear &= status not in _NEVER_CLEARS and headers.get("x-should-retry") != "false"
    return failure


def _seconds(text: str) -> float | None:
    if re.fullmatch(r"\d{1,12}(?:\.\d{1,12})?", text := text.strip()):
        return min(float(text), _LONGEST_WAIT)
    parts = _DURATION.findall(text[:100])
    total = sum(float(number) * {"ms": 0.001, "s": 1, "m": 60, "h": 3600}[unit] for number, unit in parts)
    return min(total, _LONGEST_WAIT) if parts else None


def _until(text: str, now: float) -> float | None:
    """Seconds, a duration, an HTTP date or an RFC 3339 time."""
    if ":" not in text:
        return _seconds(text)
    try:
        moment = datetime.fromisoformat(text) if text[:4].isdigit() else parsedate_to_datetime(text)
        return min(max(0, moment.timestamp() - now), _LONGEST_WAIT)
    except (ValueError, OverflowError):
        return None


def _asked_wait(headers: Mapping[str, str], error: Json, text: str, now: float) -> float | None:
    if re.fullmatch(r"\d{1,9}(?:\.\d{1,12})?", milliseconds := headers.get("retry-after-ms", "")):
        return float(milliseconds) / 1000
    if (wait := _until(headers.get("retry-after", ""), now)) is not None:
        return wait
    delays: list[Any] = [detail["retryDelay"] for detail in as_dicts(error.get("details")) if "retryDelay" in detail]
    if delays and (wait := _seconds(str(delays[0]))) is not None:
        return wait + 1  # Gemini rounds it down
    return _seconds(match[1]) if (match := _TRY_AGAIN.search(text)) else None


def _reset_wait(headers: Mapping[str, str], now: float) -> float | None:
    waits = [
        _until(headers.get(pattern.format(what="reset", of=of), ""), now)
        for pattern in ("x-ratelimit-{what}-{of}", "anthropic-ratelimit-{of}-{what}")
        for of in ("requests", "tokens", "input-tokens", "output-tokens")
        if headers.get(pattern.format(what="remaining", of=of)) == "0"
    ]
    return max(filter(None, waits), default=None)


def pause_after_success(headers: Mapping[str, str]) -> float | None:
    """When a reply says that it took the last request allowed."""
    if headers.get("x-ratelimit-remaining-requests") != "0":
        return None
    limit = _seconds(headers.get("x-ratelimit-limit-requests", ""))
    reset = _seconds(headers.get("x-ratelimit-reset-requests", ""))
    if not limit or not reset:  # Azure sends 0 and -1 when it has no figure
        return None
    return reset if reset <= 2 else reset / limit  # a long reset is the time to refill it all, not to free one place


def blames_output_limit(failure: Failure) -> bool:
    if failure.kind == Kind.TOO_BIG:
        return True
    counts_output = failure.kind == Kind.OVERFLOW and "requested" in failure.text
    return failure.status in (400, 422) and (counts_output or bool(_LIMIT_FIELD.search(failure.text)))


def blames_limit_field(failure: Failure) -> bool:
    return bool(_WRONG_FIELD.search(failure.text))


def numbers_in(failure: Failure) -> list[int]:
    return [int(number.replace(",", "")) for number in re.findall(r"(?<![\w.-])\d[\d,]{2,10}(?![\w-])", failure.text)]
