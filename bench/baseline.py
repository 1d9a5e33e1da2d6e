"""The least that an aiohttp proxy which reads what it forwards can do: it parses both bodies, and each stream event."""

import sys

import aiohttp
from aiohttp import web
from msgspec.json import decode  # the parser that loopfuse uses


async def make_app(upstream: str) -> web.Application:
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())

    async def forward(request: web.Request) -> web.StreamResponse:
        raw = await request.read()
        body = decode(raw)
        async with session.post(
            upstream + request.path, data=raw, headers={"Content-Type": "application/json"}
        ) as reply:
            if not body.get("stream"):
                decode(answer := await reply.read())
                return web.Response(body=answer, status=reply.status, content_type="application/json")
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            pending = b""
            async for chunk in reply.content.iter_any():
                *events, pending = (pending + chunk).split(b"\n\n")
                for event in events:
                    if event.startswith(b"data: {"):
                        decode(event[6:])
                await response.write(chunk)
            return response

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", forward)
    return app


if __name__ == "__main__":
    web.run_app(
        make_app(sys.argv[2]), host="127.0.0.1", port=int(sys.argv[1]), access_log=None, print=None, backlog=4096
    )
