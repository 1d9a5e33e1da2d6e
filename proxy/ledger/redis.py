"""The ledger in Redis or Valkey, shared by any number of proxies. The work is done in redis.lua."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace
from redis.exceptions import RedisError, ResponseError

from proxy.budget.room import Balance, HoldRequest
from proxy.core.clock import Clock
from proxy.ledger.contract import (
    ACCOUNTS_READ,
    GROUPS_READ,
    LEASE_SECONDS,
    Amendment,
    Counter,
    Found,
    Grant,
    GroupFigures,
    Ledger,
    LedgerUnavailable,
    LedgerUnusable,
    Lookup,
    Missed,
    Pace,
    Query,
    Records,
    Save,
    Settlement,
)
from proxy.ledger.redis_link import TIMEOUT_SECONDS, RedisLink
from proxy.runs.conversation import Conversation, Thread

FORMAT = 3
PREFIX = "loopfuse:"
_SCAN_STRETCH = 250
_GROUPS_A_TURN = 100
_ERASED_A_WALK = 5000
_OVERRIDDEN = f"{PREFIX}overridden"
_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(Conversation).decode
_unpack_thread = msgspec.msgpack.Decoder(Thread).decode
_unpack_groups = msgspec.msgpack.Decoder(list[tuple[str, tuple[int, ...]]]).decode


def _conversation(reply: list[Any]) -> Conversation:
    body, status, halted, granted, resumes, state = reply
    stored = _unpack(body)  # in format 1, with its state
    changes = {"halted": bool(int(halted)), "granted_nanousd": int(granted), "resumes": int(resumes)}
    return replace(stored, status=status.decode(), state=state or stored.state, **changes)


def _balances(reply: list[Any]) -> dict[str, Balance]:
    return {account.decode(): Balance(*numbers) for account, numbers in reply}


def _overrides(reply: list[Any]) -> dict[str, int]:
    return {name.decode(): int(nanousd) for name, nanousd in reply}


class RedisLedger(Ledger):
    def __init__(self, url: str, clock: Clock | None = None) -> None:
        """Without a clock, the server's is used."""
        self._link = link = RedisLink(url, clock)
        self._redis, self._run, self._command = link.redis, link.run, link.command
        self._renewed_at = self._reap_from = 0.0
        self._estimated = 0
        self._is_open = False

    async def open(self, *, only_to_read: bool = False) -> list[str]:
        """Gives warnings about the server's settings."""
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                if await self._redis.get(f"{PREFIX}format") not in (None, *(b"%d" % n for n in range(1, FORMAT + 1))):
                    raise LedgerUnusable(
                        f"this Redis holds a ledger of another format, likely from a newer loopfuse; this one reads "
                        f"up to {FORMAT}. Upgrade loopfuse, or choose another database"
                    )
                if only_to_read:
                    await self._run("balances", [])
                    return []
                # Older records are brought up to date as they are read.
                await self._redis.set(f"{PREFIX}format", FORMAT)
                await self._run("balances", [])
                self._is_open = True
                return await self._settings_warnings()
        except (RedisError, OSError, LedgerUnavailable) as error:
            why = (error if isinstance(error, LedgerUnavailable) else LedgerUnavailable(error)).why
            raise LedgerUnusable(f"can't use Redis as the ledger: {why}") from None

    async def _settings_warnings(self) -> list[str]:
        wanted = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
        try:
            found = {name: (await self._redis.config_get(name)).get(name) for name in wanted}
        except ResponseError:
            return ["Redis hides its settings; see docs/deploy.md for those that keep spend on record"]
        return [
            f"Redis has {name} {found[name]}, so it may lose spend; set {name} {value}"
            for name, value in wanted.items()
            if found[name] != value
        ]

    @property
    def losses(self) -> int:
        return self._link.losses

    def now(self) -> float:
        return self._link.now()

    async def find(self, lookup: Lookup) -> Found | Missed:
        reply = await self._run("find", lookup, _pack(lookup.new))
        if len(reply) == 1:
            return Missed(reply[0])
        stored, balances, probe, counts, paused, thread_id, (thread, prompt), was_taken, overrides = reply
        return Found(
            _conversation(stored) if stored else lookup.new, _balances(balances), probe, not stored,
            [(count, float(ends_at)) for count, ends_at in counts], bool(paused), thread_id.decode(),
            _unpack_thread(thread) if thread else None, prompt, bool(was_taken), _overrides(overrides),
        )  # fmt: skip

    async def hold(self, request: HoldRequest) -> Grant:
        granted, balances, blocked_by, halted, peers = await self._run("hold", request)
        tokens = None if granted < 0 else granted
        return Grant(tokens, _balances(balances), blocked_by.decode(), bool(halted), self.losses, peers > 0)

    def settle(self, settlement: Settlement) -> asyncio.Future[Any]:
        return self._run("settle", settlement)

    async def amend(self, amendment: Amendment) -> bool:
        return bool(await self._run("amend", amendment))

    async def save(self, save: Save) -> dict[str, Balance]:
        """Bytes travel beside the JSON, in which they are left empty."""
        state, calls = save.conversation.state if save.conversation else b"", save.open_calls or ("", b"", 0)
        conversation, thread = save.conversation and replace(save.conversation, state=b""), save.thread
        outline = Save(
            save.id, conversation, thread and replace(thread, state=b""), save.thread_id, b"", save.marks,
            save.unless_twin_since, (calls[0], b"", calls[2]), save.accounts,
        )  # fmt: skip
        return _balances(
            await self._run("save", outline, _pack(conversation), state, _pack(thread), save.prompt, calls[1])
        )

    async def threads(self, conversation: str) -> list[Thread]:
        return [replace(_unpack_thread(each), state=b"") for each in await self._run("threads", conversation)]

    async def upkeep(self) -> int:
        if self._renewed_at and self.now() > self._renewed_at + LEASE_SECONDS / 2:
            self._reap_from = self.now() + LEASE_SECONDS  # whatever kept us from renewing may have kept the others too
        estimated = await self._run("upkeep", (self._estimated, self.now() >= self._reap_from))
        self._renewed_at = self.now()
        return self._newly(estimated)

    async def reconcile(self, holds: Sequence[str]) -> tuple[int, list[str]]:
        estimated, unknown = await self._run("reconcile", (self._estimated, holds, str(FORMAT)))
        return self._newly(estimated), [id.decode() for id in unknown]

    def _newly(self, estimated: int) -> int:
        before, self._estimated = self._estimated, estimated
        return estimated - before

    async def count(self, counter: Counter) -> int:
        return int(await self._run("count", counter))

    def pace(self, pace: Pace) -> asyncio.Future[float]:
        async def seconds(microseconds: asyncio.Future[int]) -> float:
            return await microseconds / 1e6

        return asyncio.ensure_future(seconds(self._run("pace", pace)))

    async def knows(self, mark_keys: Sequence[str]) -> bool:
        return bool(await self._run("knows", mark_keys))

    async def balances(self, accounts: Sequence[str]) -> dict[str, Balance]:
        return _balances(await self._run("balances", accounts))

    async def accounts(self, prefix: str) -> dict[str, Balance]:
        return _balances(await self._run("accounts", prefix))

    async def conversations(self, ids: Sequence[str]) -> list[Conversation]:
        stretches = [ids[start : start + _SCAN_STRETCH] for start in range(0, len(ids), _SCAN_STRETCH)]
        return [_conversation(reply) for some in stretches for reply in await self._run("conversations", some)]

    async def matching(self, query: Query) -> list[str]:
        filtered = query != Query(query.sort, offset=query.offset, limit=query.limit)
        start, skip = (0, query.offset) if filtered else (query.offset, 0)
        stretch = _SCAN_STRETCH if filtered else min(_SCAN_STRETCH, query.limit)
        ids: list[bytes] = []
        more = True
        while more and len(ids) < skip + query.limit:
            found, more = await self._run("scan", (query, start, stretch))
            ids += found
            start += stretch
        return [id.decode() for id in dict.fromkeys(ids[skip : skip + query.limit])]

    async def halt(self, conversation: str) -> bool:
        return bool(await self._run("halt", conversation))

    async def resume(self, conversation: str, add_nanousd: int) -> bool:
        return bool(await self._run("resume", (conversation, add_nanousd)))

    async def pause(self, agent: str, paused: bool) -> None:
        await self._run("pause", (agent, paused))

    async def paused_agents(self) -> set[str]:
        return {agent.decode() for agent in await self._command(self._redis.smembers(f"{PREFIX}paused"))}

    async def record(self, records: Records) -> None:
        arguments = {
            "calls": [(conversation, expires_at) for conversation, _, expires_at in records.calls],
            "totals": [(*key, value) for key, value in records.totals.items()],
            "brief_periods": records.brief_periods,
            "groups": [(*key, figures) for key, figures in records.groups.items()],
        }
        await self._run("record", arguments, *(record for _, record, _ in records.calls))

    async def calls(self, conversation: str, most: int) -> list[bytes]:
        return list(await self._command(self._redis.lrange(f"{PREFIX}calls:{conversation}", -most, -1)))

    async def totals(self, periods: Sequence[str]) -> Mapping[str, Mapping[str, int]]:
        pipeline = self._redis.pipeline(transaction=False)
        for period in periods:
            pipeline.hgetall(f"{PREFIX}sum:{period}")
        found = zip(periods, await self._command(pipeline.execute()), strict=True)
        return {period: {name.decode(): int(value) for name, value in sums.items()} for period, sums in found}

    async def groups(self, period: str, tag: str = "") -> AsyncIterator[Sequence[GroupFigures]]:
        """Redis reads the next page while the caller works on this one."""
        pattern, seen = f"*{tag}*", set[str]()  # a scan may give an entry twice
        page = self._run("groups", (period, "0", pattern, GROUPS_READ))
        try:
            while True:
                cursor, packed = await page
                if cursor != b"0":
                    page = self._run("groups", (period, cursor.decode(), pattern, GROUPS_READ))
                groups = [group for group in _unpack_groups(packed) if group[0] not in seen]
                seen.update([name for name, _ in groups])
                for start in range(0, len(groups), _GROUPS_A_TURN):
                    await asyncio.sleep(0)  # the request takes a few turns of the event loop to go out
                    yield groups[start : start + _GROUPS_A_TURN]
                if cursor == b"0":
                    return
        finally:
            page.cancel()

    async def merge_groups(self, period: str, into: Mapping[str, str]) -> None:
        await self._run("merge_groups", (period, into))

    async def override(self, name: str, max_nanousd: int | None) -> None:
        await self._run("override", (name, max_nanousd))

    async def overrides(self, names: Sequence[str]) -> dict[str, int]:
        return _overrides(await self._run("overrides", names))

    async def overrides_under(self, prefix: str) -> dict[str, int]:
        names = await self._command(
            self._redis.zrangebylex(_OVERRIDDEN, f"[{prefix}", f"({prefix}\x7f", 0, ACCOUNTS_READ)
        )
        return await self.overrides([name.decode() for name in names])

    async def erase(self, conversations: Sequence[str], suffix: str = "") -> None:
        """Nothing lists a conversation's marks, so this walks all keys, a stretch at a time."""
        for start in range(0, max(1, len(conversations)), _ERASED_A_WALK):
            ids, cursor = conversations[start : start + _ERASED_A_WALK], "0"
            while (cursor := (await self._run("erase", (ids, suffix, cursor))).decode()) != "0":
                pass

    async def close(self) -> None:
        if self._is_open:
            with suppress(LedgerUnavailable):
                await self._run("leave", "")
        with suppress(LedgerUnavailable):
            await self._link.command(self._redis.aclose())
