"""Correcting an estimate that the provider's bill has shown to be wrong, in accounts and reports alike."""

from collections.abc import AsyncIterator

from msgspec import Struct, json
from msgspec.structs import replace

from proxy.budget.outage_share import outage_tally
from proxy.core.errors import Refusal
from proxy.core.json import Json, encode
from proxy.core.money import NANO
from proxy.core.tags import escaped
from proxy.ledger.contract import MOST_CALLS, Ledger, Rewrite, Settlement
from proxy.ledger.sums import Figures, day_sheet, rows_of_group, tags_of_group
from proxy.observe.estimates import TAG_ACCOUNT, Estimate
from proxy.observe.record import CallRecord
from proxy.runs.mark_keys import digest

_decode_call = json.Decoder(CallRecord).decode


class _Found(Struct, frozen=True):
    """An estimate, and the record of its call."""

    estimate: Estimate
    call: CallRecord
    stored: bytes


async def _recorded(ledger: Ledger, conversation: str) -> AsyncIterator[_Found]:
    for stored in await ledger.calls(conversation, MOST_CALLS):
        call = _decode_call(stored)
        for estimate in call.estimates:
            yield _Found(estimate, call, stored)


async def estimate_rows(ledger: Ledger, conversation: str) -> list[Json]:
    """A call that was open when its proxy died has no record, and so no step."""
    rows = [
        _row(found.estimate.hold, found.estimate.nanousd, found.call, found.estimate.is_corrected)
        async for found in _recorded(ledger, conversation)
    ]
    return rows + [_row(lost.hold, lost.nanousd, None, False) for lost in await ledger.lost(conversation)]


def _row(hold: str, nanousd: int, call: CallRecord | None, is_corrected: bool) -> Json:
    return {
        "id": hold,
        "at": call and call.at,
        "step": call and call.step,
        "request_id": call and call.request_id,
        "cost_usd": nanousd / NANO,
        "is_corrected": is_corrected,
    }


async def correct(ledger: Ledger, conversation: str, hold: str, nanousd: int) -> int:
    """Makes one estimate's charge this much, and gives what it was."""
    async for found in _recorded(ledger, conversation):
        if found.estimate.hold == hold:
            if not await ledger.rewrite(await _correction(ledger, found, nanousd)):
                raise _changed_meanwhile()
            return found.estimate.nanousd
    for lost in await ledger.lost(conversation):
        if lost.hold == hold:
            if not await ledger.settle(Settlement(hold, nanousd, lost.tokens)):
                raise _changed_meanwhile()
            return lost.nanousd
    raise Refusal("not_found", "This conversation has no such estimate.", status=404)


def _changed_meanwhile() -> Refusal:
    return Refusal("conflict", "The call's charge changed meanwhile. Look at it, and try again.", status=409)


async def _correction(ledger: Ledger, found: _Found, nanousd: int) -> Rewrite:
    old = found.estimate
    new = replace(old, nanousd=nanousd, outage_shares={}, guessed=0, is_corrected=True)
    estimates = [new if each is old else each for each in found.call.estimates]
    change = nanousd - old.nanousd
    call = replace(
        found.call,
        nanousd=found.call.nanousd + change,
        estimated=not all(each.is_corrected for each in estimates),
        estimates=estimates,
    )
    group = await _group_of(ledger, old)
    figures = Figures(nanousd=change, estimated=0 if old.is_corrected else -old.nanousd, guessed=-old.guessed)
    return Rewrite(
        conversation=call.conversation,
        old=found.stored,
        new=encode(call),
        accounts=await _account_changes(ledger, old, group, change),
        sums=dict.fromkeys(rows_of_group(old.day, group), figures),
    )


async def _group_of(ledger: Ledger, estimate: Estimate) -> str:
    for sheet in (day_sheet(estimate.day), estimate.day):
        async for rows in ledger.sums(sheet):
            for name, _ in rows:
                if digest(name) == estimate.group:
                    return name
    message = "A tag of this call has been erased, so its cost can no longer be found in reports."
    raise Refusal("conflict", message, status=409)


async def _account_changes(ledger: Ledger, estimate: Estimate, group: str, change: int) -> dict[str, int]:
    tags = tags_of_group(group)
    changes = {}
    for stored_name in estimate.accounts:
        of_tag = TAG_ACCOUNT.search(stored_name)
        account = stored_name + escaped(tags.get(of_tag["tag"], "")) if of_tag else stored_name
        changes[account] = change
        if stored_name in estimate.outage_shares:
            # The account paid an outage's estimates only up to its share, and gets back no more than it paid.
            tally = outage_tally(account)
            past_share = (await ledger.balances([tally]))[tally].nanousd - estimate.outage_shares[stored_name]
            changes[account] += min(estimate.nanousd, max(0, past_share))
            changes[tally] = -estimate.nanousd
    return changes
