"""Growing conversations, sent over bare sockets so that the load costs less than what it measures."""

import asyncio
import json
import os
import time
from dataclasses import dataclass

from bench.contenders import KEY, Contender
from bench.results import tool_result

_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read",
            "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
        },
    }
]


@dataclass(frozen=True)
class Size:
    """Conversations grow from nothing to twice the mean, then start anew."""

    name: str
    steps: int
    result_chars: int


SMALL, AGENT, HUGE = Size("1 KB", 6, 40), Size("100 KB", 60, 3050), Size("1 MB", 600, 3050)


def nonce() -> str:
    return os.urandom(8).hex()


class Conversation:
    def __init__(self, size: Size, model: str, step: int = 0, fault: str = "") -> None:
        self.size, self.model, self.fault = size, model, fault
        self.begin()
        for _ in range(step):
            self.add(
                {
                    "id": f"call_{nonce()}",
                    "type": "function",
                    "function": {"name": "read", "arguments": f'{{"path": "{nonce()}"}}'},
                }
            )

    def begin(self) -> None:
        self.step, self.nonce = 0, self.fault + nonce()
        self.task = self.nonce
        opening = [{"role": "system", "content": "You fix bugs."}, {"role": "user", "content": f"Fix #{self.nonce}#"}]
        self.start = bytearray(_compact({"model": self.model, "messages": opening})[:-2])

    def add(self, call: dict[str, object]) -> None:
        self.step, self.nonce = self.step + 1, nonce()
        result = {
            "role": "tool",
            "tool_call_id": call["id"],
            "content": tool_result(self.size.result_chars, f"#{self.nonce}#"),
        }
        turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, result]
        self.start += b"," + _compact(turns)[1:-1]

    def body(self, more: bytes = b"") -> bytes:
        return b'%s],"tools":%s%s}' % (self.start, _TOOLS_JSON, more)

    def call_in(self, reply: bytes) -> dict[str, object]:
        return json.loads(reply)["choices"][0]["message"]["tool_calls"][0]

    def take(self, reply: bytes) -> None:
        call = self.call_in(reply)
        if json.loads(call["function"]["arguments"])["path"] != self.nonce:
            raise ValueError("this is the reply to another request")
        self.begin() if self.step == self.size.steps else self.add(
            {key: call[key] for key in ("id", "type", "function")}
        )


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


_TOOLS_JSON = _compact(_TOOLS)
_MESSAGES_TOOLS_JSON = _compact([{"name": "read", "input_schema": _TOOLS[0]["function"]["parameters"]}])
_RESPONSES_TOOLS_JSON = _compact([{"type": "function"} | _TOOLS[0]["function"]])


class MessagesConversation(Conversation):
    """The same, in the Messages API."""

    def begin(self) -> None:
        self.step = 0
        self.nonce = nonce()
        task = {"role": "user", "content": f"Fix #{self.nonce}#"}
        opening = {"model": self.model, "system": "You fix bugs.", "max_tokens": 4000, "messages": [task]}
        self.start = bytearray(_compact(opening)[:-2])

    def add(self, call: dict[str, object]) -> None:
        self.step += 1
        self.nonce = nonce()
        use = {"type": "tool_use", "id": call["id"], "name": "read", "input": json.loads(call["function"]["arguments"])}
        text = tool_result(self.size.result_chars, f"#{self.nonce}#")
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": text}
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        self.start += b"," + _compact(turns)[1:-1]

    def body(self, more: bytes = b"") -> bytes:
        return b'%s],"tools":%s%s}' % (self.start, _MESSAGES_TOOLS_JSON, more)

    def call_in(self, reply: bytes) -> dict[str, object]:
        use = json.loads(reply)["content"][-1]
        return {"id": use["id"], "type": "function", "function": {"arguments": json.dumps(use["input"])}}


class ResponsesConversation(Conversation):
    """The same, in the Responses API."""

    def begin(self) -> None:
        self.step = 0
        self.nonce = nonce()
        task = {"role": "user", "content": f"Fix #{self.nonce}#"}
        self.start = bytearray(_compact({"model": self.model, "instructions": "You fix bugs.", "input": [task]})[:-2])

    def add(self, call: dict[str, object]) -> None:
        self.step += 1
        self.nonce = nonce()
        made = {"type": "function_call", "call_id": call["id"], "name": "read"}
        made["arguments"] = call["function"]["arguments"]
        text = tool_result(self.size.result_chars, f"#{self.nonce}#")
        output = {"type": "function_call_output", "call_id": call["id"], "output": text}
        self.start += b"," + _compact([made, output])[1:-1]

    def body(self, more: bytes = b"") -> bytes:
        return b'%s],"tools":%s%s}' % (self.start, _RESPONSES_TOOLS_JSON, more)

    def call_in(self, reply: bytes) -> dict[str, object]:
        made = json.loads(reply)["output"][-1]
        return {"id": made["call_id"], "type": "function", "function": {"arguments": made["arguments"]}}


class Connection:
    def __init__(self, to: Contender, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.to, self.reader, self.writer = to, reader, writer
        self.longest_gap = 0.0

    @classmethod
    async def open(cls, to: Contender) -> "Connection":
        return cls(to, *await asyncio.open_connection("127.0.0.1", to.port))

    def send(self, body: bytes, key: str = KEY, cut: int | None = None) -> None:
        head = f"POST {self.to.path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        self.writer.write((head.encode() + body)[:cut])

    async def receive(self) -> tuple[int, bytes]:
        head = (await self.reader.readuntil(b"\r\n\r\n")).lower()
        if b"content-length:" in head:
            return int(head[9:12]), await self.reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        parts, last = [], time.monotonic()
        while size := int(await self.reader.readline(), 16):
            parts.append((await self.reader.readexactly(size + 2))[:-2])
            self.longest_gap, last = max(self.longest_gap, time.monotonic() - last), time.monotonic()
        await self.reader.readline()
        return int(head[9:12]), b"".join(parts)

    async def post(self, body: bytes) -> bytes:
        self.send(body)
        status, reply = await self.receive()
        if status != 200:
            raise ValueError(f"{self.to.name} answered {status}: {reply[:300]!r}")
        return reply


def stream_body(model: str, tag: str, chunks: int, seconds: float) -> bytes:
    return json.dumps(
        {"model": model, "stream": True, "messages": [{"role": "user", "content": f"#{tag} {chunks} {seconds}#"}]}
    ).encode()


async def stream(to: Contender, chunks: int, seconds: float, delay: float = 0) -> float:
    """Gives the longest gap between two chunks."""
    await asyncio.sleep(delay)
    connection, tag = await Connection.open(to), nonce()
    reply = await connection.post(stream_body(to.model, tag, chunks, seconds))
    connection.writer.close()
    if reply.count(b'"w') != chunks - 1 or tag[-12:].encode() not in reply or b"[DONE]" not in reply:
        raise ValueError(f"{to.name} sent an incomplete stream")
    return connection.longest_gap
