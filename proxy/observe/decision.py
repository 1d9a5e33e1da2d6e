"""The record of one call. It holds no key, and no text from a prompt or reply unless capture is on."""

from msgspec import Struct

from proxy.apis.view import Reply, View
from proxy.conversation.memory import Memory
from proxy.conversation.steps import Action
from proxy.guards.judge import Verdict
from proxy.pricing.rates import Usage
from proxy.upstream.targets import Target

NO_MODEL = "none"


class Decision(Struct, omit_defaults=True):
    at: float = 0
    conversation: str = ""
    step: int = 0
    agent: str = "default"
    api: str = ""
    stream: bool = False
    model: str = ""  # as asked for
    label: str = NO_MODEL  # of the model last tried, bounded
    answered_by: str = ""
    upstream: str = ""
    attempts: int = 0
    outcome: str = "ok"  # or stopped, refused, failed, abandoned, passed
    status: int = 0
    code: str = ""
    reason: str = ""
    would_stop: str = ""
    limit: str = ""
    actions: list[str] = []
    findings: list[str] = []
    tools: list[str] = []
    loop: str = ""
    repeats: int = 0  # the step before this call was like the one so many steps before it
    ends_run: bool = False
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    nanousd: int = 0
    estimated: bool = False
    price_guessed: bool = False
    seconds: float = 0
    first_token_seconds: float = 0
    overhead_seconds: float = 0
    texts: dict[str, str] = {}

    def judged(self, verdict: Verdict, memory: Memory) -> None:
        self.findings += verdict.findings
        self.loop, self.repeats = memory.loop_kind, verdict.repeats

    def attempted(self, target: Target, label: str) -> None:
        self.attempts += 1
        self.upstream, self.label = target.endpoint.name, label

    def served(self, target: Target, label: str) -> None:
        self.answered_by, self.upstream, self.label = target.name, target.endpoint.name, label

    def add(self, usage: Usage, nanousd: int) -> None:
        self.input_tokens += usage.input
        self.cached_tokens += usage.cached
        self.output_tokens += usage.output
        self.nanousd += nanousd

    def replied(self, view: View, reply: Reply, action: Action) -> None:
        # A name read from free text is kept only if the prompt offers it, or it could be any word of the reply.
        names = (call.name for call in action.calls[:8] if call.name)
        self.tools = [name[:64] for name in names if reply.calls or any(name in turn.text for turn in view.turns[:2])]
