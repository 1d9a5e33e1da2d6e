"""Questions for an operator, and the calls that wait for their answers."""

from msgspec import Struct
from msgspec.structs import replace

MOST_WAITING = 100  # calls of one caller, over all the proxies on a ledger


class OperatorQuestion(Struct, frozen=True, kw_only=True):
    """Whether a run may go on past one of its limits. All the calls that meet that limit share it."""

    key: str
    code: str  # these three are of the stop that comes if nobody answers
    limit: str
    message: str
    budget: str = ""  # its name, if the question is a budget's and not a conversation's
    holder: str = ""  # whose account in that budget
    would_cut: bool = False  # there is money for a shorter reply, which a resume alone allows
    asked_at: float
    until: float


class WaitingCall(Struct, frozen=True, kw_only=True):
    """One call that waits for a question's answer."""

    id: str
    caller: str  # as `Spender.key`
    conversation: str
    thread: str
    agent: str
    resumes: int  # its conversation's, when it began to wait
    question: OperatorQuestion

    def with_times(self, asked_at: float, until: float) -> "WaitingCall":
        """With its question's times as the ledger has them, from the first call that asked it."""
        return replace(self, question=replace(self.question, asked_at=asked_at, until=until))
