"""The ledger as operators see it."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from msgspec import json
from msgspec.structs import asdict

from proxy.admin.audit import AuditTrail
from proxy.admin.budgets import budget_uses, described, owner_of
from proxy.admin.report import Report, used_tags
from proxy.admin.report_query import ReportQuery, utc_day
from proxy.admin.standing import Standing
from proxy.budget.accounts import SUB_AGENTS, all_steps, thread_account, tightest
from proxy.budget.room import Balance
from proxy.core.json import Json
from proxy.core.money import NANO
from proxy.core.tags import KEY, tags_from
from proxy.guards import CODES, MEANINGS
from proxy.guards.loops import WHAT
from proxy.guards.notes import words_of
from proxy.guards.questions import what_is_asked
from proxy.ledger.contract import Ledger
from proxy.ledger.keyring import Keyring
from proxy.ledger.sums import Figures, hour_sheet
from proxy.observe.observer import Observer
from proxy.observe.record import CallRecord
from proxy.policy.command_run import PROJECT
from proxy.policy.settings import Settings
from proxy.runs.conversation import MAIN, Conversation, Thread
from proxy.runs.state import WouldStop
from proxy.runs.waiting import WaitingCall
from proxy.upstream.health import Condition

_NOT_SHOWN = (
    "nanousd",
    "label",
    "conversation",
    "tags",
    "needs",
    "notes",
    "breakdown",
    "estimates",
    "downgrade_saved",
    "cap_left",
)
_decode_call = json.Decoder(CallRecord).decode


class Serving(Protocol):
    """The running proxy, as the admin API needs it."""

    settings: Settings
    ledger: Ledger
    observer: Observer
    keyring: Keyring
    audit: AuditTrail
    admin_token: str
    viewer_token: str

    async def end_halted_calls(self) -> None: ...

    async def wake_waiting_calls(self) -> None: ...

    async def flush_history(self) -> None: ...

    async def upstream_conditions(self) -> dict[str, Condition]: ...


async def conversation_rows(ledger: Ledger, standings: Sequence[Standing]) -> list[Json]:
    errors = await asyncio.gather(*[_last_error(ledger, each) for each in standings])
    rows = [conversation_row(each, ledger.now()) for each in standings]
    return [row | {"last_error": error} for row, error in zip(rows, errors, strict=True)]


async def _last_error(ledger: Ledger, standing: Standing) -> Json | None:
    """Nothing of ours stops a conversation whose last call failed, but its agent may well have given up."""
    id = standing.conversation.id
    if standing.status != "running" or standing.balances[id].holds:
        return None
    for call in await stored_calls(ledger, standing.conversation, 1):
        if call.outcome in ("failed", "refused"):
            return {"code": call.code, "status": call.status}
    return None


def conversation_row(standing: Standing, now: float) -> Json:
    c, state, stop, own = standing.conversation, standing.state, standing.stop, standing.own_cap
    balance, left = standing.balances[c.id], tightest(standing.caps, standing.balances)
    return {
        "id": c.id,
        "label": c.label,
        "agent": c.agent,
        "model": c.model,
        "status": standing.status,
        "code": stop and stop.code,
        "cause": stop and _cause(stop.code),
        "reason": stop.message if stop and stop.code != "stopped_by_operator" else None,
        "limit": stop and stop.limit,
        "question": _question(standing.waiting, now) if standing.waiting else None,
        "run": _run(standing),
        "is_enforced": standing.is_enforced,
        "looping": standing.looping,
        "has_finished": c.status == "finished",
        "is_stopped_by_operator": bool(c.halted),
        "is_agent_paused": standing.is_agent_paused,
        "blocking_budget": _blocking_budget(standing, now),
        "would_stop": state.would_stop and _would_stop(state.would_stop, balance),
        "tags": tags_from(c.tags),
        "steps": all_steps(c.id, standing.balances),
        "tokens": balance.tokens,
        "spent_usd": balance.nanousd / NANO,
        "held_usd": balance.held_nanousd / NANO,
        "calls_in_flight": balance.holds,
        "max_usd": None if own.limit.max_nanousd is None else own.limit.max_nanousd / NANO,
        "spent_of_max_usd": standing.balances[own.limit.account].nanousd / NANO,  # today's, if its cap is for a day
        "remaining_usd": left and left[0] / NANO,
        "tightest_limit": left and left[1].key,
        "burn_usd_per_minute": round(standing.burn_at(now)) / NANO,
        "started_at": c.started_at,
        "last_at": c.last_at,
        "idle_seconds": max(0, round(now - c.last_at)),
    }


def _blocking_budget(standing: Standing, now: float) -> Json | None:
    cap = standing.blocking_budget
    if not (cap and cap.budget and cap.limit.max_nanousd is not None):
        return None
    return described(cap.budget, now) | {
        "agent": owner_of(cap),
        "of": cap.holder,
        "spent_usd": standing.balances[cap.limit.account].nanousd / NANO,
        "max_usd": cap.limit.max_nanousd / NANO,
    }


def _run(standing: Standing) -> Json | None:
    """Its `loopfuse run`."""
    cap = standing.run_cap
    if not (standing.run and cap):
        return None
    return {
        "id": standing.run.id,
        "spent_usd": standing.balances[cap.limit.account].nanousd / NANO,
        "max_usd": None if cap.limit.max_nanousd is None else cap.limit.max_nanousd / NANO,
        "has_ended": standing.state.has_command_ended,
    }


def _question(calls: Sequence[WaitingCall], now: float) -> Json:
    """The oldest that a conversation's calls wait for."""
    question = calls[0].question
    return {
        "text": what_is_asked(question),
        "code": question.code,
        "cause": _cause(question.code),
        "limit": question.limit,
        "budget": question.budget or None,
        "of": question.holder or None,
        "would_cut": question.would_cut,
        "asked_at": question.asked_at,
        "expires_at": question.until,
        "seconds_left": max(0, round(question.until - now)),
        "calls": len(calls),
        "threads": sorted({call.thread for call in calls}),
    }


def _cause(code: str) -> str:
    """Why a conversation or a thread is stopped, in a word or two."""
    return (code in CODES and CODES[code].cause) or code


def _would_stop(stop: WouldStop, balance: Balance) -> Json:
    saved = max(0, balance.nanousd - stop.nanousd) / NANO
    return {
        "code": stop.code,
        "cause": _cause(stop.code),
        "limit": stop.limit,
        "after_steps": stop.steps,
        "saved_usd": saved,
    }


async def thread_rows(ledger: Ledger, conversation: str, *, has_ended: bool = False) -> list[Json]:
    """In the order of the tree, each after its parent. `has_ended`: its `loopfuse run` has."""
    threads = await ledger.threads(conversation)
    accounts = {thread.id: thread_account(conversation, thread.id) for thread in threads if thread.id != MAIN}
    balances = await ledger.balances([conversation, conversation + SUB_AGENTS, *accounts.values()])
    used = {id: (balances[account].steps, balances[account].nanousd) for id, account in accounts.items()}
    steps, nanousd = sum(each[0] for each in used.values()), sum(each[1] for each in used.values())
    used[MAIN] = all_steps(conversation, balances) - steps, balances[conversation].nanousd - nanousd
    if any(used[MAIN]) and all(thread.id != MAIN for thread in threads):
        threads.insert(0, Thread(MAIN))
    known = {thread.id for thread in threads}
    root = MAIN if MAIN in known else ""
    children: dict[str, list[Thread]] = {}
    for thread in threads:  # a parent that we don't know is the main thread, under its agent's own name for it
        children.setdefault("" if thread.id == MAIN else thread.parent if thread.parent in known else root, []).append(
            thread
        )
    rows: dict[str, Json] = {}
    # Callers name parents, so those may form a ring, which no path from the root reaches.
    waiting = [(thread, "", 0) for thread in reversed(children.get("", []) + threads)]
    while waiting:
        thread, parent, depth = waiting.pop()
        if thread.id not in rows:
            code = thread.status if thread.status not in ("running", "finished") else None
            status = "ended" if has_ended and thread.status == "running" else thread.status
            rows[thread.id] = {
                "id": thread.id,
                "parent": parent or None,
                "depth": depth,
                "kind": thread.kind,
                "status": "stopped" if code else status,
                "code": code,
                "cause": code and _cause(code),
                "steps": used[thread.id][0],
                "spent_usd": used[thread.id][1] / NANO,
            }
            waiting += [(child, thread.id, depth + 1) for child in reversed(children.get(thread.id, []))]
    return list(rows.values())


async def threads_now(ledger: Ledger, row: Json) -> list[Json]:
    """A thread's status is what its last call met, unless its next one waits.

    The main thread is also stopped and resumed with its conversation.
    """
    threads = await thread_rows(ledger, row["id"], has_ended=bool(row["run"] and row["run"]["has_ended"]))
    waiting = set(row["question"]["threads"]) if row["question"] else set()
    for thread in threads:
        if thread["id"] in waiting:
            thread.update(status="waiting", code=None, cause=None)
        elif thread["id"] == MAIN and thread["status"] != "finished" and (thread["code"] or row["code"]):
            thread.update(status=row["status"], code=row["code"], cause=row["cause"])
    return threads


async def stored_calls(ledger: Ledger, conversation: Conversation, most: int) -> list[CallRecord]:
    calls = map(_decode_call, await ledger.calls(conversation.id, most))
    return sorted((call for call in calls if call.at >= conversation.started_at), key=lambda call: call.at)


async def timeline(runtime: Serving, conversation: Conversation, most: int) -> list[Json]:
    calls = await stored_calls(runtime.ledger, conversation, most)
    wording = runtime.settings.agents.get(conversation.agent, runtime.settings.default).rules.loops.notes
    repeating = _repeating(calls)
    last_tool: dict[str, str] = {}  # by thread
    rows = []
    for index, call in enumerate(calls):
        row = {key: value for key, value in asdict(call).items() if key not in _NOT_SHOWN}
        row["results"] = [
            {"tool": result.tool or last_tool.get(call.thread, ""), "chars": result.chars} for result in call.results
        ]
        row["corrected"] = any(estimate.is_corrected for estimate in call.estimates)
        if call.tools:
            last_tool[call.thread] = call.tools[0]
        row["note"] = call.texts.get("note") or words_of(call.notes, wording, "…")
        row["texts"] = {name: text for name, text in call.texts.items() if name != "note"}
        rows.append(
            row | {"cost_usd": call.nanousd / NANO, "repeating": index in repeating, "why": WHAT.get(call.loop)}
        )
    return rows


def _repeating(calls: Sequence[CallRecord]) -> set[int]:
    """The places of the steps that repeat an earlier one of their thread, and of those earlier ones."""
    repeating = set[int]()
    steps_by_thread: dict[str, list[int]] = {}
    for index, call in enumerate(calls):
        steps = steps_by_thread.setdefault(call.thread, [])
        if call.repeats:  # a step is judged when its result arrives, which is with the call after the one that made it
            repeating.update(steps[-1:], steps[-1 - call.repeats :][:1])
        if call.outcome == "ok":
            steps.append(index)
    return repeating


def kept_tag_names(settings: Settings) -> list[str]:
    """The policy's, and those that loopfuse adds itself."""
    names = list(settings.policy.tags)
    if settings.run:
        names.append(PROJECT)
    if settings.issuing_agents:
        names.append(KEY)
    return list(dict.fromkeys(names))


async def overview(runtime: Serving) -> Json:
    ledger, settings = runtime.ledger, runtime.settings
    now = ledger.now()
    today, minute = (await Report(ReportQuery(utc_day(now), utc_day(now))).read(ledger)).total, int(now // 60)
    by_minute = await ledger.sheet(hour_sheet(minute // 60 - 1)) | await ledger.sheet(hour_sheet(minute // 60))
    paused, upstreams = await ledger.paused_agents(), []
    for name, health in (await runtime.upstream_conditions()).items():
        lately = {"failure_share": round(health.failure_share, 3), "seconds": round(health.seconds, 3)}
        breakers = len(health.open_breakers)
        upstreams.append({"name": name, "attempts": health.attempts, **lately, "open_breakers": breakers})
    minutes, agents = range(minute - 59, minute + 1), sorted({settings.default.name, *settings.agents, *paused})
    tags = kept_tag_names(settings)
    if PROJECT not in tags and PROJECT in await used_tags(ledger):
        tags.append(PROJECT)
    return {
        "now": now,
        "mode": settings.policy.mode,
        "tags": tags,
        "issuing_agents": list(settings.issuing_agents),
        "meanings": MEANINGS,
        "capture": settings.capture is not None,
        "today": {"spent_usd": today["cost_usd"]} | today,
        "spend_by_minute": [{"at": at * 60, "usd": by_minute.get(str(at), Figures()).nanousd / NANO} for at in minutes],
        "budgets": await budget_uses(ledger, settings),
        "upstreams": upstreams,
        "agents": [
            {
                "name": name,
                "paused": name in paused,
                "is_enforced": settings.agents.get(name, settings.default).rules.is_enforced,
            }
            for name in agents
        ],
    }
