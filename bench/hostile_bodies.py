"""Request bodies that are built to cost a proxy as much as their size allows. Each is under 10 MB."""

import gzip
import json
from collections.abc import Callable
from typing import Any, NamedTuple

SIZE = 9_900_000
NONCE = {"note": "#n#"}  # the mock answers only a request that ends with one
TASK = {"role": "user", "content": "Do the task."}


class Body(NamedTuple):
    raw: bytes
    path: str = "chat/completions"
    is_zipped: bool = False

    @property
    def sent(self) -> bytes:
        return gzip.compress(self.raw, 1) if self.is_zipped else self.raw


def body(path: str = "chat/completions", **fields: Any) -> Body:
    limit = {"max_tokens": 100} if path != "responses" else {}
    request = {"model": "big"} | limit | fields | ({} if "tools" in fields else NONCE)
    return Body(json.dumps(request, separators=(",", ":"), ensure_ascii=False).encode(), path)


def filled(unit: str) -> str:
    return unit * (SIZE // (len(json.dumps(unit, ensure_ascii=False).encode()) - 2))


def step(result: str, arguments: str = "{}", number: int = 0) -> list[dict[str, Any]]:
    call = {"id": f"c{number}", "function": {"name": "read", "arguments": arguments}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": f"c{number}", "content": result},
    ]


def result(text: str) -> Body:
    return body(messages=[TASK, *step(text)])


def field(value: bytes, count: int) -> Body:
    return Body(body(messages=[TASK]).raw.replace(b"{", b'{"metadata":[%s],' % b",".join([value] * count), 1))


def schema(parameters: dict[str, Any]) -> Body:
    """The mock calls `read` with the nonce as its path."""
    tool = {"type": "function", "function": {"name": "read", "parameters": parameters}}
    return body(tools=[tool], messages=[{"role": "user", "content": f"#{'a' * 40}-#"}])


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def many_calls(count: int, result: str = "") -> Body:
    calls, results = zip(*(step(result, number=number) for number in range(count)), strict=True)
    reply = {"role": "assistant", "tool_calls": [each["tool_calls"][0] for each in calls]}
    return body(messages=[TASK, reply, *results])


def branching() -> dict[str, Any]:
    levels = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    return {"$ref": "#/$defs/d0", "$defs": levels | {"d40": {"enum": list(range(9000))}}}


BODIES: dict[str, Callable[[], Body]] = {
    "a slow pattern in a schema": lambda: schema(
        {"properties": {"path": {"$ref": "#/$defs/enum"}}, "$defs": {"enum": {"pattern": "^(a+)+$"}}}
    ),
    "a schema that branches 40 times": lambda: schema(branching()),
    "a CSV result": lambda: result(filled("17,2026-12-25 10:04:07,Müller,3.50s,a1b2c3d4\n")),
    "a result of line breaks": lambda: result(filled("\n")),
    "a result of one-letter words": lambda: result(filled("a ")),
    "a result of labels": lambda: body(messages=[{"role": "user", "content": filled("Action: a\nObservation: b\n")}]),
    "a result that is JSON of empty objects": lambda: result(f"[{filled('{},')}0]"),
    "a result with one emoji": lambda: result(filled("text ") + "🙂"),
    "a question with one emoji": lambda: body(
        messages=[TASK, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": filled("text ") + "🙂"}]
    ),
    "a system prompt in parts, with one emoji": lambda: body(
        messages=[{"role": "system", "content": [text_part(filled("text ")), text_part("🙂")]}, TASK]
    ),
    "300 results of times and ids": lambda: many_calls(300, "id 17,2026-12-25 10:04:07,3.50s,a1b2c3d4\n" * 750),
    "a reply of line breaks": lambda: body(messages=[TASK, {"role": "assistant", "content": filled("\n") + "."}, TASK]),
    "a reply of tags": lambda: body(messages=[TASK, {"role": "assistant", "content": filled("</Observation")}, TASK]),
    "arguments of short strings": lambda: body(messages=[TASK, *step("ok", "[" + filled('"ab",') + "0]")]),
    "a system prompt of Chinese": lambda: body(messages=[{"role": "system", "content": filled("你好")}, TASK]),
    "5,000 empty results": lambda: many_calls(5000),
    "9,000 calls in one reply": lambda: many_calls(9000),
    "10,000 steps": lambda: body(messages=[TASK, *(turn for n in range(10_000) for turn in step("x" * 800, number=n))]),
    "25,000 user turns": lambda: body(messages=[{"role": "user", "content": "hi"}] * 25_000),
    "25,000 replies": lambda: body(messages=[{"role": "assistant", "content": "hi"}] * 25_000),
    "25,000 item references": lambda: body("responses", input=[{"id": f"i{n}"} for n in range(25_000)]),
    "25,000 tool results in one turn": lambda: body(
        "messages", messages=[{"role": "user", "content": [{"type": "tool_result", "content": ""}] * 25_000}]
    ),
    "600,000 turns": lambda: body(messages=[{"role": "user"}] * 600_000),
    "70,000 turns of 100 letters": lambda: body(messages=[{"role": "user", "content": "x" * 110}] * 70_000),
    "900,000 empty objects": lambda: field(b"{}", 900_000),
    "2 million strings, zipped": lambda: field(b'"ab"', 1_950_000)._replace(is_zipped=True),
    "5 million numbers": lambda: field(b"1", 4_900_000),
    "490,000 fractions": lambda: field(b"1.5", 490_000),
    "200,000 fields": lambda: body(messages=[TASK], **{f"f{n}": 0 for n in range(200_000)}),
    "deep nesting": lambda: field(b"[" * 90_000 + b"]" * 90_000, 1),
    "half a surrogate pair after many escapes": lambda: Body(result(filled("\\") + "@").raw.replace(b"@", b"\\ud83d")),
    "JSON that is cut short": lambda: Body(result(filled("\\")).raw[:-5]),
}
