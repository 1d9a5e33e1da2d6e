"""A conversation as the ledger keeps it, and the marks by which its next request finds it."""

from msgspec import Struct, field

from proxy.core.clock import NEVER

ACTIVE_SECONDS = 600
BURN_SECONDS = 60


class Conversation(Struct, frozen=True, gc=False):
    id: str
    agent: str = ""
    label: str = ""  # the caller's own id for it
    opening: str = ""  # a fingerprint of its first request
    started_at: float = 0
    last_at: float = 0
    expires_at: float = NEVER
    status: str = "running"  # or finished, or the code that stopped it
    model: str = ""
    burn_nanousd: int = 0  # a minute, lately
    state: bytes = field(default=b"", name="memory")
    # Only an operator changes these three; saving a conversation leaves them alone.
    halted: bool = False
    granted_nanousd: int = 0
    resumes: int = 0
    as_of: float = 0  # when the call that saved it arrived; a slow call's save never replaces a later call's

    def burn_at(self, now: float) -> float:
        """Its burn rate, which fades to nothing over an idle minute."""
        return self.burn_nanousd * max(0.0, 1 - (now - self.last_at) / BURN_SECONDS)


class Mark(Struct, frozen=True, gc=False):
    """A fingerprint by which a later request finds its conversation. Twins leave equal marks."""

    key: str
    expires_at: float


class Probe(Struct, frozen=True, gc=False):
    """Takes the newest mark with this key that nobody has taken, else the newest."""

    key: str
    max_uses: int = 0  # 0: any number
    active_within: float = 0  # seconds; 0: however long ago
