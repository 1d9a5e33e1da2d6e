"""The proxy's own answers to calls that it will not make."""

# Codes that end a run, as opposed to refusing one call.
RUN_ENDING_CODES = frozenset({"budget_exceeded", "step_limit", "time_limit", "loop_detected", "stopped_by_operator"})


class Refusal(Exception):
    """Frameworks search error text for "429", "rate limit" and "too many tokens", so a stop's message holds none of
    these, and no amount or id that might. Those go in headers."""

    def __init__(
        self, code: str, message: str, *, limit: str = "", status: int = 400, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.limit = limit
        self.status = status
        self.retry_after = retry_after


def bad_request(message: str, code: str = "invalid_request", status: int = 400) -> Refusal:
    return Refusal(code, message, status=status)


def busy(reason: str, limit: str, retry_after: float = 1) -> Refusal:
    message = f"loopfuse is busy: {reason}. Try again shortly."
    return Refusal("busy", message, limit=limit, status=429, retry_after=retry_after)
