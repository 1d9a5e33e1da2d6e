"""The admin API. Every route needs the admin token, so that an agent can't lift its own stop."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from proxy.admin import views
from proxy.admin.report import GROUPS, build_report
from proxy.core.errors import Refusal, bad_request
from proxy.core.json import Json, encode, parse_request
from proxy.core.money import nanousd
from proxy.ledger.contract import Query
from proxy.policy.values import parse_usd
from proxy.runs.conversation import Conversation

Handler = Callable[[web.Request], Awaitable[Json]]


class Admin:
    def __init__(self, runtime: views.Serving) -> None:
        self._runtime, self._ledger = runtime, runtime.ledger

    def add_to(self, app: web.Application) -> None:
        routes: list[tuple[str, str, Handler]] = [
            ("GET", "conversations", self.listing),
            ("GET", "conversations/{id}", self.show),
            ("POST", "conversations/{id}/stop", self.stop),
            ("POST", "conversations/{id}/resume", self.resume),
            ("POST", "agents/{name}/{change:pause|resume}", self.pause),
            ("GET", "budgets", self.budgets),
            ("GET", "report", self.report),
            ("GET", "overview", lambda _: views.overview(self._runtime)),
            ("*", "{rest:.*}", self.unknown),
        ]
        for method, path, handler in routes:
            app.router.add_route(method, f"/admin/{path}", self._guarded(handler))

    def _guarded(self, handler: Handler) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def guarded(request: web.Request) -> web.Response:
            try:
                given = request.headers.get("Authorization", "").encode(errors="replace")
                if not hmac.compare_digest(given, f"Bearer {self._runtime.admin_token}".encode()):
                    raise Refusal("invalid_admin_token", "This needs the admin token, as a bearer token.", status=401)
                status, body = 200, await handler(request)
            except Refusal as refusal:
                status, body = refusal.status, {"error": {"code": refusal.code, "message": refusal.message}}
            return web.json_response(body=encode(body), status=status, headers={"Cache-Control": "no-store"})

        return guarded

    async def unknown(self, request: web.Request) -> Json:
        raise Refusal("not_found", "There is no such admin route.", status=404)

    async def listing(self, request: web.Request) -> Json:
        within, limit = _number(request, "active_within", 0, 0, 10**9), _number(request, "limit", 50, 1, 500)
        query = Query(
            _choice(request, "sort", ("recent", "spend", "burn")), request.query.get("agent", ""),
            _choice(request, "status", ("", "running", "finished", "stopped")),
            self._ledger.now() - within if within else 0, _number(request, "offset", 0, 0, 10**9), limit + 1,
        )  # fmt: skip
        found = await self._ledger.search(query)
        rows = await views.conversation_rows(self._runtime, found[:limit])
        if query.sort == "burn":
            rows.sort(key=lambda row: (-row["burn_usd_per_minute"], -row["last_at"]))
        return {"conversations": rows, "next_offset": query.offset + limit if len(found) > limit else None}

    async def _conversation(self, request: web.Request) -> Conversation:
        found = await self._ledger.conversations([request.match_info["id"]])
        if not found:
            raise Refusal("not_found", "There is no such conversation. It may have expired.", status=404)
        return found[0]

    async def _row(self, request: web.Request) -> Json:
        return (await views.conversation_rows(self._runtime, [await self._conversation(request)]))[0]

    async def show(self, request: web.Request) -> Json:
        await self._runtime.observer.history.flush(self._ledger)
        row = await self._row(request)
        calls = await views.timeline(self._runtime, await self._conversation(request))
        return row | {"threads": await views.thread_rows(self._ledger, row["id"]), "calls": calls}

    async def stop(self, request: web.Request) -> Json:
        id = (await self._conversation(request)).id
        await self._ledger.halt(id)
        await self._runtime.end_halted_calls()
        self._runtime.observer.log.say("info", f"an operator stopped conversation {id}")
        return await self._row(request)

    async def resume(self, request: web.Request) -> Json:
        id, raw = (await self._conversation(request)).id, await request.read()
        body = parse_request(raw) if raw.strip() else {}
        try:
            if body.keys() - {"add_usd"}:
                raise ValueError("it is the only field here")
            amount = 0 if body.get("add_usd") is None else nanousd(parse_usd(body["add_usd"]))
        except ValueError as error:
            raise bad_request(f"add_usd: {error}.") from None
        await self._ledger.resume(id, amount)
        self._runtime.observer.log.say("info", f"an operator resumed conversation {id}")
        return await self._row(request)

    async def pause(self, request: web.Request) -> Json:
        name, paused = request.match_info["name"], request.match_info["change"] == "pause"
        settings = self._runtime.settings
        if name not in {settings.default.name, *settings.agents, *await self._ledger.paused_agents()}:
            raise Refusal("not_found", "The policy has no agent of that name.", status=404)
        await self._ledger.pause(name, paused)
        await self._runtime.end_halted_calls()
        self._runtime.observer.log.say("info", f"an operator {'paused' if paused else 'resumed'} agent {name}")
        return {"agent": name, "paused": paused}

    async def budgets(self, request: web.Request) -> Json:
        return {"budgets": await views.budget_uses(self._runtime)}

    async def report(self, request: web.Request) -> Json:
        await self._runtime.observer.history.flush(self._ledger)
        return await build_report(self._ledger, _choice(request, "by", GROUPS), _number(request, "days", 30, 1, 400))


def _choice(request: web.Request, name: str, options: tuple[str, ...]) -> Any:
    value = request.query.get(name, options[0])
    if value not in options:
        raise bad_request(f"{name} must be one of: {', '.join(filter(None, options))}.")
    return value


def _number(request: web.Request, name: str, default: int, least: int, most: int) -> int:
    text = request.query.get(name, str(default))
    if not (text.isascii() and text.isdigit() and len(text) <= 10 and least <= int(text) <= most):
        raise bad_request(f"{name} must be a whole number from {least} to {most}.")
    return int(text)
