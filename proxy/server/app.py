"""The aiohttp application: routes, and the task in which each call runs."""

import asyncio
import re
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from aiohttp import web
from multidict import CIMultiDict
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from proxy.apis.api import Api
from proxy.apis.chat import CHAT
from proxy.apis.messages import MESSAGES
from proxy.apis.responses import RESPONSES
from proxy.apis.single_shot import COMPLETIONS, EMBEDDINGS
from proxy.dashboard.admin import Admin
from proxy.dashboard.page import add_page
from proxy.dashboard.views import budget_uses
from proxy.ledger.contract import LedgerUnavailable
from proxy.pricing.money import NANO
from proxy.refusal import Refusal, busy
from proxy.server.call import Call
from proxy.server.passthrough import pass_through
from proxy.server.path import guard
from proxy.server.replies import refusal_response
from proxy.server.runtime import Runtime

GUARDED: dict[str, Api] = {api.path: api for api in (CHAT, RESPONSES, MESSAGES, COMPLETIONS, EMBEDDINGS)}
# Anthropic's SDK adds /v1 to a base URL that may already end in it; Azure's adds /openai and a deployment.
_ROUTE = re.compile(r"(?:/agents/([^/]+))?(?:/v1)*(?:/openai(?:/v1)?(?:/deployments/([^/]+))?)?(/.*?)?/?", re.DOTALL)


def build_app(runtime: Runtime) -> web.Application:
    routes = _Routes(runtime)
    app = web.Application()
    for path in GUARDED:
        app.router.add_post(f"/v1{path}", routes.call)  # found at once, without trying the patterns
    app.router.add_get("/", routes.home)
    app.router.add_get("/healthz", routes.alive)
    app.router.add_get("/readyz", routes.ready)
    app.router.add_get("/metrics", routes.metrics)
    Admin(runtime).add_to(app)
    add_page(app)
    app.router.add_route("*", "/{rest:.*}", routes.call)
    return app


class _Routes:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def call(self, request: web.Request) -> web.StreamResponse:
        runtime = self._runtime
        route = _ROUTE.fullmatch(request.path)
        agent, deployment, path = route.groups("") if route else ("", "", "")
        guarded = GUARDED.get(path) if request.method == "POST" else None
        api = guarded or (MESSAGES if "anthropic-version" in request.headers or path.startswith("/messages") else CHAT)
        if runtime.is_draining:
            response = refusal_response(api, busy("it is shutting down", ""), CIMultiDict())
            response.force_close()
            return response
        call = Call(runtime, request, api, agent or None, deployment or None)
        return await self._run(call, guard(call) if guarded else pass_through(call, path))

    async def _run(self, call: Call, work: Coroutine[Any, Any, web.StreamResponse]) -> web.StreamResponse:
        """aiohttp cancels a handler whose client leaves. The call hears of that, but finishes in its own time."""
        calls, task = self._runtime.calls, asyncio.create_task(self._without_bugs(call, work))
        calls[task] = call
        task.add_done_callback(calls.pop)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            call.watch.interrupt("left")
            raise

    async def _without_bugs(self, call: Call, work: Coroutine[Any, Any, web.StreamResponse]) -> web.StreamResponse:
        try:
            return await work
        except Exception as error:
            self._runtime.log_bug(error)
            if call.request.writer.output_size and (transport := call.request.transport):
                transport.abort()
            return refusal_response(
                call.api, Refusal("internal_error", "loopfuse met a bug; see its log.", status=500), CIMultiDict()
            )

    async def home(self, request: web.Request) -> web.Response:
        return web.Response(text="loopfuse is running. Point your client's base_url at /v1, or open /dashboard.\n")

    async def alive(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(self, request: web.Request) -> web.Response:
        runtime = self._runtime
        policy = runtime.settings.policy
        if runtime.is_draining:
            return web.Response(status=503, text="draining\n")
        if not runtime.books.is_reachable and policy.on_ledger_failure == "refuse" and policy.mode == "enforce":
            return web.Response(status=503, text="the ledger is unavailable\n")
        return web.Response(text="ok\n")

    async def metrics(self, request: web.Request) -> web.Response:
        runtime, metrics = self._runtime, self._runtime.metrics
        with suppress(LedgerUnavailable):
            uses = await budget_uses(runtime) if runtime.books.is_reachable else []
            for gauge in (metrics.budget_used, metrics.budget_spent, metrics.budget_limit):
                gauge.clear()
            for use in uses:
                labels = use["name"], use["agent"]
                metrics.budget_spent.labels(*labels).set(use["spent_usd"])
                if use["max_usd"] is not None:
                    metrics.budget_limit.labels(*labels).set(use["max_usd"])
                    metrics.budget_used.labels(*labels).set(use["share"])
        metrics.held.set(runtime.books.held_nanousd / NANO)
        metrics.active.set(len(runtime.runs))
        metrics.in_flight.set(len(runtime.calls))
        metrics.ledger_up.set(runtime.books.is_reachable)
        metrics.breakers.clear()
        for name in runtime.settings.targets.endpoints:
            metrics.breakers.labels(name).set(runtime.health.open_breakers(name))
        return web.Response(body=generate_latest(metrics.registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
