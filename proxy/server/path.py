"""A call's path: read, identify, judge, hold, forward, settle, report."""

from aiohttp import web

from proxy.server import closing, endings
from proxy.server.call import Call
from proxy.server.deliver import deliver, relay
from proxy.server.forward import forward
from proxy.server.identify import identify
from proxy.server.prepare import prepare
from proxy.server.reading import read
from proxy.server.reporting import report
from proxy.server.review import review


async def guard(call: Call) -> web.StreamResponse:
    response: web.StreamResponse | None = None
    try:
        await read(call)
        await identify(call)
        draft = await prepare(call)
        served = await forward(call, draft)  # holds each attempt's worst case before it is sent
        if served.stream:
            response = await relay(call, draft, served, served.stream)
        else:
            response = await deliver(call, draft, await review(call, draft, served))
    except endings.TROUBLE as trouble:
        response = await endings.end(call, trouble)
    finally:
        await closing.close(call)  # settles; every ending but a bug of ours has done so already
        report(call, response.status if response is not None else 500)
    return response
