"""A provider that costs next to nothing to run, on bare sockets. It echoes each request's nonce and keeps a bill.

A request's last `#nonce#` may carry orders: `#nonce chunks seconds#` streams, and a nonce that starts with
`fail`, `limit` or `cut` meets that fault. A request without a nonce gets the bills.
"""

import asyncio
import os
import re
import sys

NANOUSD_IN, NANOUSD_OUT, TOKENS_OUT = 8000, 40_000, 20
_ORDERS = re.compile(rb"#([\w-]+)(?: (\d+) ([\d.]+))?#")
_HEAD = b'{"id":"chatcmpl-1","object":"chat.completion%s","created":1,"model":"big","choices":['
_REPLY = _HEAD % b"" + (
    b'{"index":0,"finish_reason":"tool_calls","message":{"role":"assistant","content":null,"tool_calls":[{"id":"call_%s",'
    b'"type":"function","function":{"name":"read","arguments":"{\\"path\\": \\"%s\\"}"}}]}}],"usage":%s}'
)
_OTHER_REPLIES = {  # by path
    b"/v1/messages": b'{"type":"message","role":"assistant","stop_reason":"tool_use","content":[{"type":"tool_use",'
    b'"id":"toolu_%s","name":"read","input":{"path":"%s"}}],"usage":{"input_tokens":%d,"output_tokens":%d}}',
    b"/v1/responses": b'{"status":"completed","output":[{"type":"function_call","call_id":"call_%s","name":"read",'
    b'"arguments":"{\\"path\\": \\"%s\\"}"}],"usage":{"input_tokens":%d,"output_tokens":%d}}',
}
_CHUNK = b"data: " + _HEAD % b".chunk" + b'{"index":0,"delta":{"content":"%s "},"finish_reason":%s}]}\n\n'
_END = b"data: " + _HEAD % b".chunk" + b'],"usage":%s}\n\ndata: [DONE]\n\n'


class Mock(asyncio.Protocol):
    bills = [0, 0]  # for replies that are read whole, and for streams that someone will cut  # noqa: RUF012

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport, self.buffer, self.needed = transport, bytearray(), 0

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        if not self.needed and (end := self.buffer.find(b"\r\n\r\n")) >= 0:
            length = re.search(rb"(?i)content-length: *(\d+)", self.buffer[:end])
            self.size = int(length[1]) if length else 0
            self.path = bytes(self.buffer[:end].split(b" ", 2)[1])
            self.needed = end + 4 + self.size
        if self.needed and len(self.buffer) >= self.needed:
            orders = _ORDERS.findall(self.buffer, max(0, self.needed - 1500))
            self.buffer, self.needed = bytearray(), 0
            self.answer(*orders[-1]) if orders else self.send(200, b"[%d,%d]" % tuple(Mock.bills))

    def send(self, status: int, body: bytes, headers: bytes = b"") -> None:
        head = b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\n%s\r\n"
        self.transport.write(head % (status, len(body), headers) + body)

    @property
    def tokens_in(self) -> int:
        return min(self.size // 4, 500_000)

    def usage(self, tokens_out: int) -> bytes:
        tokens_in = self.tokens_in
        return b'{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}' % (
            tokens_in,
            tokens_out,
            tokens_in + tokens_out,
        )

    def reply(self, nonce: bytes) -> bytes:
        call_id = os.urandom(12).hex().encode()
        if shape := _OTHER_REPLIES.get(self.path):
            return shape % (call_id, nonce, self.tokens_in, TOKENS_OUT)
        return _REPLY % (call_id, nonce, self.usage(TOKENS_OUT))

    def answer(self, nonce: bytes, chunks: bytes, seconds: bytes) -> None:
        if nonce.startswith((b"fail", b"limit")) and os.urandom(1) < b"\x80":
            status = 500 if nonce.startswith(b"fail") else 429
            return self.send(status, b'{"error":{"message":"trouble"}}', b"retry-after-ms: 1\r\n")
        Mock.bills[nonce.startswith((b"cut", b"leave"))] += self.tokens_in * NANOUSD_IN
        if not chunks:
            Mock.bills[nonce.startswith((b"cut", b"leave"))] += TOKENS_OUT * NANOUSD_OUT
            return self.send(200, self.reply(nonce))
        self.transport.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        self.stream(nonce, 1, int(chunks), float(seconds), asyncio.get_running_loop().time())

    def stream(self, nonce: bytes, number: int, chunks: int, seconds: float, start: float) -> None:
        if self.transport.is_closing() or (number == 3 and nonce.startswith(b"cut")):
            return self.transport.close()
        Mock.bills[nonce.startswith((b"cut", b"leave"))] += NANOUSD_OUT
        if number < chunks:
            data = _CHUNK % (b"w%d" % number, b"null")
            self.transport.write(b"%x\r\n%s\r\n" % (len(data), data))
            asyncio.get_running_loop().call_at(
                start + number * seconds, self.stream, nonce, number + 1, chunks, seconds, start
            )
        else:
            data = _CHUNK % (nonce[-12:], b'"stop"') + _END % self.usage(chunks)
            self.transport.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data))


async def main(port: int) -> None:
    await (await asyncio.get_running_loop().create_server(Mock, "127.0.0.1", port, backlog=8192)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
