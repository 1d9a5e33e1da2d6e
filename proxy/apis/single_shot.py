"""Embeddings and legacy completions: metered and held like any call, with no history to follow."""

from proxy.apis.api import Api, Sending, StreamReader
from proxy.apis.body import as_dict, as_dicts, encode, model_name, optional, whole_number, wrong_type
from proxy.apis.chat import ChatStream
from proxy.apis.openai_usage import read_usage
from proxy.apis.view import Json, Reply, View
from proxy.upstream.dialects import Dialect


class Completions(Api):
    name = "chat"  # whoever speaks chat is asked for these too
    path = "/completions"
    takes_batches = True
    prompt_fields: tuple[str, ...] = ("suffix", "prompt")

    def read(self, body: Json, raw: bytes | None = None) -> View:
        prompt = body.get("prompt")
        if type(prompt) not in (str, list):
            raise wrong_type("prompt", "a string or an array")
        prompts = len(prompt) if type(prompt) is list and prompt and type(prompt[0]) is not int else 1
        each = max(whole_number(body, "n", 1) or 1, whole_number(body, "best_of", 1) or 1)
        stream, limit = bool(optional(body, "stream", bool)), whole_number(body, "max_tokens")
        return View(self, body, raw, model_name(body), stream, [], limit=limit, choices=prompts * each)

    def ceiling(self, dialect: Dialect) -> int | None:
        return 16 if dialect.catalog in ("openai", "azure") else None

    def changes(self, view: View, sending: Sending) -> Json:
        changes: Json = {"max_tokens": sending.limit} if sending.limit else {}
        if view.stream and sending.ask_usage:
            changes["stream_options"] = as_dict(view.body.get("stream_options")) | {"include_usage": True}
        return changes

    def read_reply(self, body: Json, dialect: Dialect) -> Reply:
        usage, seen = read_usage(body.get("usage"), dialect), len(encode(as_dicts(body.get("choices"))))
        return Reply(usage=usage, output_bytes=seen, error=as_dict(body.get("error")) or None)

    def stream_reader(self, view: View, sending: Sending) -> StreamReader:
        return ChatStream(view, sending)


class Embeddings(Completions):
    path = "/embeddings"
    prompt_fields = ("input",)

    def read(self, body: Json, raw: bytes | None = None) -> View:
        if type(body.get("input")) not in (str, list):
            raise wrong_type("input", "a string or an array")
        return View(self, body, raw, model_name(body), False, [], limit=0)


COMPLETIONS = Completions()
EMBEDDINGS = Embeddings()
