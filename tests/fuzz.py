"""Coverage-guided fuzzing of one parser: python -m tests.fuzz stream|request|policy [libFuzzer flags]."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

with atheris.instrument_imports(include=["proxy", "yaml"]):
    from proxy.policy.load import PRESETS
    from tests.support import histories, properties
    from tests.support.provider import Written, sse

REPLY = Written("m", "Action: look(1)", [("call_1", "look", '{"at": 1}')], 9, 9, 2, False)


def streams():
    for api in ("chat", "responses", "messages"):
        yield b"".join(
            data if isinstance(data, bytes) else sse(data, api) for _, data in getattr(REPLY, f"{api}_events")(True)
        )
        yield sse(
            getattr(REPLY, api)()
            | {"error": {"code": 429, "message": "Try again in 1m2s", "details": [{"retryDelay": "5s"}]}}
        )


def requests():
    answered = [{"role": "assistant", "content": REPLY.messages()["content"]}]
    answered.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": "x"}]})
    items = [*REPLY.responses()["output"], {"type": "function_call_output", "call_id": "call_1", "output": "x"}]
    opening, tools = histories.OPENING[1:], [{"name": "look", "parameters": {"type": "object"}}]
    kept = [keep(opening, REPLY.chat()["choices"][0]["message"], "Error 5s") for keep, _ in histories.SHAPES.values()]
    for history in (*kept, opening + answered * 2, opening + items * 2):
        yield json.dumps(
            {"model": "m", "max_tokens": 9, "tools": tools, "messages": history, "input": history}
        ).encode()


PARSERS = {
    "stream": (lambda data: properties.check_stream_parser(data, [7 * byte for byte in data[-4:]]), streams),
    "request": (properties.check_request_parser, requests),
    "policy": (properties.check_policy_parser, lambda: map(Path.read_bytes, PRESETS.glob("*.yaml"))),
}

if __name__ == "__main__":
    check, seeds = PARSERS[sys.argv[1]]
    with TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, "-timeout=5", *sys.argv[2:]], check)
        atheris.Fuzz()
