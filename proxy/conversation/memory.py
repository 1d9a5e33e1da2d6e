"""What the ledger keeps about a conversation between calls. It holds fingerprints, never text from the agent."""

import msgspec
from msgspec import Struct

# These are stored as arrays. A later release may add fields with defaults at the end, and change nothing else.


class ActionPrint(Struct, array_like=True, gc=False):
    whole: int
    words: bytes  # a sample of 16-bit hashes, to tell how alike two texts are
    thought: bytes


class StepPrint(Struct, array_like=True, gc=False):
    action: ActionPrint
    result: int
    answer: int  # as `result`, but a short one keeps its times
    setback: int  # of an error or a miss, without the words that echo the action; else 0


class Anchor(Struct, array_like=True, gc=False):
    """The start of a prompt whose tokens the provider has counted."""

    target: str
    length: int
    digest: bytes
    tokens: int
    media_extra: int
    documents: int


class Stop(Struct, array_like=True, gc=False, frozen=True):
    code: str
    message: str
    limit: str
    cap: str = ""  # for a budget: its account and size then, so that a new window or a higher cap ends the stop
    answered: bool = False


class Stopped(Exception):
    def __init__(self, stop: Stop) -> None:
        self.stop = stop


class Memory(Struct, array_like=True, gc=False):
    turn_started_at: float = 0  # when a person last spoke
    turn_first_step: int = 0
    user_turns: list[int] = []
    resumes: int = 0
    stop: Stop | None = None

    steps: list[StepPrint] = []
    step_count: int = 0
    last_progress: int = 0
    step_id: int = 0
    staleness: float = 0
    cycles: list[int] = []  # for each period from 1, how many steps in a row have repeated at that distance
    loop_kind: str = ""
    nudged: bool = False

    replied_at: float = 0
    last_reply: int = 0  # 0: the last request got none
    awaits_result: bool = False
    pending: ActionPrint | None = None  # our last reply's action, for clients that won't send it back

    anchor: Anchor | None = None
    peak_tokens: int = 0
    references: list[int] = []
    reference_count: int = 0
    upstream: str = ""
    mixed: bool = False  # more than one upstream has written this history
    route: str = ""
    downgraded_for: str = ""  # as Stop.cap
    told_budget: float = 0  # the highest share in `warn_at` that the model has heard of
    told_steps: float = 0
    reasked_early_answer: bool = False


_decoder = msgspec.msgpack.Decoder(Memory)
pack = msgspec.msgpack.Encoder().encode


def unpack(stored: bytes) -> Memory:
    return _decoder.decode(stored) if stored else Memory()
