"""The neutral view: a request and a reply as guards see them, whichever API carried them."""

from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct, field

from proxy.pricing.rates import Usage

if TYPE_CHECKING:
    from proxy.apis.api import Api

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]

# Allowances for media, whose tokens the body's size doesn't show.
IMAGE_TOKENS = 16_384
AUDIO_BYTES_PER_TOKEN = 32  # of base64: 8 kbit/s audio then counts as 41 tokens a second


class ToolCall(Struct, gc=False):
    id: str
    name: str
    arguments: str
    freeform: bool = False  # a custom tool's input, which need not be JSON


class Turn(Struct, gc=False):
    role: Role
    text: str
    item: int = -1  # its place in the wire's own list; several turns may share one
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    failed: bool = False
    has_media: bool = False


class Media(Struct):
    cache_marks: bool = False
    images: int = 0
    audio: bool = False
    inline_bytes: int = 0  # base64, which says little about tokens
    tokens: int = 0
    documents: int = 0  # files and links, any of which may fill the window

    def add_image(self, data: object) -> None:
        self.images += 1
        self.tokens += IMAGE_TOKENS
        self.inline_bytes += len(data) if isinstance(data, str) else 0

    def add_audio(self, data: object) -> None:
        size = len(data) if isinstance(data, str) else 0
        self.audio = True
        self.inline_bytes += size
        self.tokens += size // AUDIO_BYTES_PER_TOKEN

    def add_document(self, data: object) -> None:
        self.documents += 1
        self.inline_bytes += len(data) if isinstance(data, str) else 0


class View(Struct):
    api: "Api"
    body: Json
    raw: bytes | None  # the caller's bytes, until something is edited
    model: str
    stream: bool
    turns: list[Turn]
    media: Media = field(default_factory=Media)
    tools: dict[str, Any] = field(default_factory=dict)  # name to JSON Schema, or None without one
    builtin_tools: bool = False  # the provider's own, whose names we can't list
    limit: int | None = None  # the caller's output limit
    least_limit: int = 1
    choices: int = 1
    structured: bool = False  # the caller will parse the reply as a given type
    tool_required: bool = False
    tier: str = ""
    long_cache: bool = False
    session: str = ""  # an id for the conversation in the body
    references: tuple[str, ...] = ()  # ids of history that the provider holds, newest last
    stored_prompt: str = ""
    stored_conversation: bool = False
    unmetered: str = ""  # why its cost can't be known, if so


class Reply(Struct):
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    usage: Usage | None = None
    output_bytes: int = 0  # of everything generated that we saw, reasoning included
    pieces: int = 0  # streamed deltas with content, each at least one token
    truncated: bool = False
    references: tuple[str, ...] = ()  # ids by which later requests may refer to it
    error: Json | None = None  # a failure reported under status 200
