"""Issuing, listing, revoking and erasing keys."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct, ValidationError, convert, json
from msgspec.structs import replace

from proxy.admin import parameters as read
from proxy.admin.audit import AuditTrail
from proxy.budget.accounts import day_name
from proxy.core.clock import NEVER
from proxy.core.errors import Refusal, bad_request
from proxy.core.json import Json, parse_request
from proxy.core.money import NANO
from proxy.core.tags import CUSTOMER, KEY, LONGEST_VALUE, MOST_TAGS, Tags
from proxy.ledger.contract import Ledger
from proxy.ledger.issued_keys import IssuedKey, issued_key_from, save_keys
from proxy.ledger.keyring import Keyring
from proxy.ledger.sums import month_of, tags_of_group
from proxy.policy.load import REPORT_WORDS
from proxy.policy.settings import Settings, key_digest, new_key

_NAME = re.compile(r"\w[\w.@+'-]{0,127}")  # an email address is one
_WORD = re.compile(r"[\w.-]{1,64}", re.ASCII)  # as the policy names agents and tags


class _Wanted(Struct, frozen=True, forbid_unknown_fields=True):
    """A request for a key."""

    agent: str
    name: str
    tags: dict[str, str] = {}
    expires: str | None = None


class Keys:
    """What operators do with issued keys."""

    def __init__(self, ledger: Ledger, keyring: Keyring, audit: AuditTrail) -> None:
        self._ledger = ledger
        self._keyring = keyring
        self._audit = audit

    async def issue(self, who: str, settings: Settings, body: bytes) -> Json:
        """The answer is the only place where the key itself ever stands."""
        now = self._ledger.now()
        wanted = _read_wanted(body, settings)
        made = new_key()
        key = IssuedKey(
            digest=key_digest(made),
            name=wanted.name,
            agent=wanted.agent,
            tags=_checked_tags(wanted.tags, settings),
            issued_at=now,
            expires_at=read.end(wanted.expires, "expires", now),
        )
        await self._keyring.refresh()
        older = [each for each in self._keyring.named(key.name) if each.status(now) == "live"]
        async with self._audit.change(who, "key_new", _target(key), None, _described(key, now)):
            await save_keys(self._ledger.journals, [key])
        await self._keyring.poll()
        return {"key": made} | _row(key, now) | {"older_live_keys": [each.short_id for each in older]}

    async def listing(self, parameters: read.Parameters) -> Json:
        """By name, and a name's newest first."""
        read.check_known(parameters, ("q", "agent", "status", "limit"))
        text = read.one(parameters, "q").casefold()
        agent = read.one(parameters, "agent")
        status = read.choice(parameters, "status", ("", "live", "expired", "revoked"))
        limit = read.number(parameters, "limit", 10**9, 1, 10**9)
        await self._keyring.refresh()
        now = self._ledger.now()
        keys = [
            key
            for key in reversed(self._keyring.by_digest.values())
            if key.name and text in key.name.casefold() and agent in ("", key.agent) and status in ("", key.status(now))
        ]
        keys.sort(key=lambda key: key.name)
        uses = await self._ledger.journals.key_uses()
        spent = await self._spent_this_month()
        rows = [
            _row(key, now) | {"last_used_at": uses.get(key.digest), "spent_usd": spent[key.name] / NANO}
            for key in keys[:limit]
        ]
        return {"keys": rows, "count": len(keys)}

    async def _spent_this_month(self) -> Counter[str]:
        """Nanodollars, by name."""
        spent: Counter[str] = Counter()
        async for rows in self._ledger.sums(month_of(day_name(self._ledger.now())), f",{KEY}="):
            for group, figures in rows:
                spent[tags_of_group(group).get(KEY, "")] += figures.nanousd
        return spent

    async def revoke(self, who: str, name: str, parameters: read.Parameters) -> Json:
        """All of a name's keys, or the one with this id."""
        read.check_known(parameters, ("id",))
        await self._keyring.refresh()
        keys = [key for key in self._keyring.named(name) if read.one(parameters, "id", key.short_id) == key.short_id]
        if not keys:
            raise Refusal("not_found", "No such key was issued. The policy's own keys are removed there.", status=404)
        now = self._ledger.now()
        revoked = []
        for key in keys:
            if key.revoked_at is None:
                old = {"status": key.status(now)}
                async with self._audit.change(who, "key_revoke", _target(key), old, {"status": "revoked"}):
                    await save_keys(self._ledger.journals, [replace(key, revoked_at=now)])
                revoked.append(key.short_id)
        await self._keyring.poll()
        return {"name": name, "revoked": revoked}

    async def erased_with(self, tag: str, value: str) -> list[IssuedKey]:
        """A customer's keys go with the customer. Of those that share any other tag, such as a team, live ones stay."""
        await self._keyring.refresh()
        now = self._ledger.now()
        return [
            key
            for key in self._keyring.by_digest.values()
            if {**key.tags, KEY: key.name}.get(tag) == value and (tag in (CUSTOMER, KEY) or key.status(now) != "live")
        ]

    def names_left_empty(self, erased: Sequence[IssuedKey]) -> set[str]:
        """Those that have no other key."""
        digests = {key.digest for key in erased}
        others = {key.name for key in self._keyring.by_digest.values() if key.digest not in digests}
        return {key.name for key in erased} - others

    async def erase(self, keys: Sequence[IssuedKey]) -> None:
        """Leaves only their digests, as those of revoked keys."""
        journals = self._ledger.journals
        blanks = {key.digest: IssuedKey(digest=key.digest, revoked_at=self._ledger.now()) for key in keys}
        async for place, body in journals.walk("keys"):
            record = issued_key_from(body)
            if record.digest in blanks:
                await journals.rewrite("keys", place, body, json.encode(replace(blanks[record.digest], id=record.id)))
        await save_keys(journals, blanks.values())  # for the proxies that have read the old records
        await self._keyring.poll()


def _read_wanted(body: bytes, settings: Settings) -> _Wanted:
    try:
        wanted = convert(parse_request(body), _Wanted)
    except ValidationError as error:
        raise bad_request(f'Ask for a key like {{"agent": "devs", "name": "bob"}}: {str(error)[:200]}.') from None
    if not _NAME.fullmatch(wanted.name):
        raise bad_request("A key's name is up to 128 letters, digits and .@+-_', and starts with a letter or digit.")
    if not _WORD.fullmatch(wanted.agent) or (settings.is_served and wanted.agent not in settings.issuing_agents):
        choices = f" Choose from: {', '.join(settings.issuing_agents)}." if settings.issuing_agents else ""
        raise bad_request(f"Keys are issued only for an agent that has issued_keys: true in the policy.{choices}")
    return wanted


def _checked_tags(given: Mapping[str, str], settings: Settings) -> Tags:
    """Each is spelt as the policy spells it, so that its budgets apply."""
    if len(given) > MOST_TAGS:
        raise bad_request(f"A key has at most {MOST_TAGS} tags.")
    tags = {settings.tag_names.get(name.lower(), name): value for name, value in given.items()}
    for name, value in tags.items():
        if not _WORD.fullmatch(name):
            raise bad_request("A tag's name is up to 64 letters, digits, dots, dashes and underscores.")
        if name == KEY or REPORT_WORDS.fullmatch(name):
            raise bad_request(f"Reports use the word {name} themselves. Give this tag another name.")
        if not 0 < len(value) <= LONGEST_VALUE:
            raise bad_request(f"The tag {name} needs a value of up to {LONGEST_VALUE} characters.")
    return tags


def _target(key: IssuedKey) -> Json:
    return {KEY: key.name, "id": key.short_id}


def _described(key: IssuedKey, now: float) -> Json:
    expires_at = key.expires_at if key.expires_at < NEVER else None
    return {"status": key.status(now), "agent": key.agent, "tags": key.tags, "expires_at": expires_at}


def _row(key: IssuedKey, now: float) -> Json:
    times = {"issued_at": key.issued_at, "revoked_at": key.revoked_at}
    return {"name": key.name, "id": key.short_id} | _described(key, now) | times
