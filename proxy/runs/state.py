"""What is kept about a conversation between calls: fingerprints, never text. Each part has one owner."""

import msgspec
from msgspec import Struct

from proxy.core.errors import Stop


class Stored(Struct, array_like=True, frozen=True, gc=False):
    """Stored as an array. A later release may add fields with defaults at the end, and change nothing else."""


class ActionPrint(Stored, frozen=True):
    whole: int
    words: bytes  # a sample of 16-bit hashes, to tell how alike two texts are
    thought: bytes


class StepPrint(Stored, frozen=True):
    action: ActionPrint
    result: int
    answer: int  # as `result`, but a short one keeps its times
    error: int  # of an error or a miss, without the words that echo the action; else 0


class FollowState(Stored, frozen=True):
    """Owned by guards/follow.py."""

    user_turns: tuple[int, ...] = ()
    step_id: int = 0
    replied_at: float = 0
    last_reply: int = 0  # 0: the last request got none
    awaits_result: bool = False


class LimitsState(Stored, frozen=True):
    """Owned by guards/limits.py."""

    spoke_at: float = 0  # when a person last did
    steps_before: int = 0  # the steps made by then
    resumes: int = 0
    told_budget: float = 0  # the highest share in `warn_at` that the model has heard of
    told_steps: float = 0
    reasked_early_answer: bool = False


class LoopState(Stored, frozen=True):
    """Owned by guards/loops.py."""

    steps: tuple[StepPrint, ...] = ()
    step_count: int = 0
    last_progress: int = 0
    staleness: float = 0
    cycles: tuple[int, ...] = ()  # for each period from 1, how many steps in a row have repeated at that distance
    kind: str = ""
    nudged: bool = False
    pending: ActionPrint | None = None  # our last reply's action, for clients that won't send it back


class RoutingState(Stored, frozen=True):
    """Owned by guards/routing.py."""

    upstream: str = ""
    mixed: bool = False  # more than one upstream has written this history
    route: str = ""
    downgraded_for: str = ""  # as Stop.cap


class State(Stored, frozen=True):
    follow: FollowState = FollowState()
    limits: LimitsState = LimitsState()
    loop: LoopState = LoopState()
    routing: RoutingState = RoutingState()
    stop: Stop | None = None  # owned by guards/stops.py


class Counted(Stored, frozen=True):
    """A prompt whose tokens the provider has counted. Its last items are open: a client may yet add to them."""

    deployment: str
    open_length: int
    open_digest: bytes
    tokens: int
    open_media_tokens: int
    open_documents: int
    closed_items: int = 0
    closed_digest: bytes = b""
    field_digests: tuple[bytes, ...] | None = None  # None in format 1, where the fields began the open part
    audio: bool = False
    long_cache: bool = False


class PromptState(Stored, frozen=True):
    """Owned by budget/estimate.py. It is saved apart from `State`, since usage may come after the next step."""

    counted: Counted | None = None
    peak_tokens: int = 0
    references: tuple[int, ...] = ()
    reference_count: int = 0


pack = msgspec.msgpack.Encoder().encode
_unpack_state = msgspec.msgpack.Decoder(State).decode
_unpack_prompt = msgspec.msgpack.Decoder(PromptState).decode


def is_format_1(state: bytes) -> bool:
    return state.startswith(b"\xdc")  # as does an array of more than 15 fields


def unpack(state: bytes, prompt: bytes = b"") -> tuple[State, PromptState]:
    if is_format_1(state):
        old = msgspec.msgpack.decode(state)
        follow, limits = [old[2], old[8], *old[13:16]], [*old[:2], old[3], *old[25:28]]
        state = pack([follow, limits, [*old[5:8], *old[9:13], old[16]], old[21:25], old[4]])
        prompt = prompt or pack(old[17:21])
    return _unpack_state(state) if state else State(), _unpack_prompt(prompt) if prompt else PromptState()
