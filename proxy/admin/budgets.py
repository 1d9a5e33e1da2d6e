"""Budgets and their accounts, as operators and callers see them."""

import asyncio
from collections.abc import Sequence

from proxy.budget.accounts import Cap, budget_cap, budget_prefix, holder_in, override_prefix, with_overrides
from proxy.budget.outage_share import outage_tally
from proxy.budget.windows import window_of
from proxy.core.errors import Refusal, bad_request
from proxy.core.folding import folded
from proxy.core.json import Json
from proxy.core.money import NANO
from proxy.core.tags import LONGEST_VALUE
from proxy.ledger.contract import Ledger
from proxy.policy.command_run import OwnBudget
from proxy.policy.schema.budgets import Budget
from proxy.policy.settings import Settings

ACCOUNTS_SHOWN = 20
_MOST_SEARCHED = 100_000


def described(budget: Budget, now: float) -> Json:
    description: Json = {
        "name": budget.name,
        "scope": budget.scope,
        "tag": budget.tag,
        "window": budget.window,
        "ends_at": None if budget.window == "total" else window_of(budget.window, now, budget.timezone).ends_at,
    }
    if budget.timezone:
        description["timezone"] = budget.timezone
    if budget.models:
        description["models"] = budget.models
    return description


async def account_rows(ledger: Ledger, caps: Sequence[Cap]) -> list[Json]:
    overrides = await ledger.overrides([cap.override for cap in caps if cap.override])
    ends = await ledger.override_ends(list(overrides)) if overrides else {}
    accounts = [cap.limit.account for cap in caps]
    balances = await ledger.balances([*accounts, *map(outage_tally, accounts)])
    rows = []
    for cap in with_overrides(caps, overrides):
        balance, most = balances[cap.limit.account], cap.limit.max_nanousd
        row: Json = {
            "of": cap.holder, "spent_usd": balance.nanousd / NANO, "held_usd": balance.held_nanousd / NANO,
            "max_usd": None if most is None else most / NANO,
            "remaining_usd": None if most is None else max(0, most - balance.nanousd) / NANO,
            "is_overridden": cap.override in overrides,
        }  # fmt: skip
        if cap.override in ends:
            row["until"] = ends[cap.override]
        if in_outages := balances[outage_tally(cap.limit.account)].nanousd:
            row["outage_usd"] = in_outages / NANO
        rows.append(row)
    return rows


async def budget_uses(ledger: Ledger, settings: Settings, text: str = "", most: int = ACCOUNTS_SHOWN) -> list[Json]:
    """For a budget with many accounts, the top figures are those of the first: its biggest spender, or best match."""
    now, uses = ledger.now(), []
    for owner, budget in settings.budgets():
        spenders = await ledger.account_names(budget_prefix(budget, owner, now), _MOST_SEARCHED if text else most + 1)
        overridden = await ledger.overrides_under(override_prefix(budget, owner))
        found = await asyncio.to_thread(_holders, spenders, text) if text else _holders(spenders, text)
        holders = found[:most] + _holders(list(overridden), text)
        accounts = await account_rows(ledger, [budget_cap(budget, owner, each, now) for each in dict.fromkeys(holders)])
        cap = None if budget.max_usd is None else float(budget.max_usd)
        spent, own_cap = (accounts[0]["spent_usd"], accounts[0]["max_usd"]) if accounts else (0, cap)
        share = None if own_cap is None else spent / own_cap if own_cap else 1
        figures = {"max_usd": own_cap, "policy_max_usd": cap, "spent_usd": spent, "share": share, "accounts": accounts}
        figures["has_more_accounts"] = len(found) > most
        uses.append(described(budget, now) | {"agent": owner, "when": budget.when} | figures)
    return uses


def _holders(accounts: Sequence[str], text: str) -> list[str]:
    """Whose these accounts are, if their name holds the text. A name that is the whole text comes first."""
    wanted = folded(text)
    holders = list(map(holder_in, accounts))
    if not wanted:
        return holders
    return sorted([each for each in holders if wanted in folded(each)], key=lambda each: folded(each) != wanted)


def owner_of(cap: Cap) -> str:
    """The agent whose budget it is, or "" for the top level."""
    return cap.override.partition("/")[0]


async def cap_in_force(ledger: Ledger, cap: Cap) -> Json:
    """As the audit trail has it."""
    (row,) = await account_rows(ledger, [cap])
    return {field: row[field] for field in ("max_usd", "until") if field in row}


def audit_target(cap: Cap) -> Json:
    assert cap.budget
    target: Json = {"budget": cap.budget.name}
    if owner := owner_of(cap):
        target["agent"] = owner
    if cap.budget.scope != "all":
        target["account"] = {cap.budget.tag or cap.budget.scope: cap.holder}
    return target


async def raise_caps_of_run(ledger: Ledger, caps: Sequence[Cap], add_nanousd: int) -> None:
    """Of these caps, those that one `loopfuse run` has to itself."""
    for cap in caps:
        if add_nanousd and isinstance(cap.budget, OwnBudget) and cap.limit.max_nanousd is not None:
            await ledger.override(cap.override, cap.limit.max_nanousd + add_nanousd)


def find_account(settings: Settings, name: str, agent: str | None, holder: str, now: float) -> Cap:
    """Without `agent`, the top-level budget of that name comes first."""
    named = {owner: budget for owner, budget in settings.budgets() if budget.name == name and agent in (None, owner)}
    if not named:
        raise Refusal("not_found", "The policy has no budget of that name.", status=404)
    if len(named) > 1 and "" not in named:
        raise bad_request(f"Several agents have a budget of that name. Give agent: {', '.join(named)}.")
    owner, budget = next(iter(named.items()))
    if len(holder) > LONGEST_VALUE:
        raise bad_request(f"An account's name is at most {LONGEST_VALUE} characters.")
    if budget.scope == "all" and holder:
        raise bad_request("This budget has one account, for everything. Leave the value out.")
    if budget.scope == "agent" and holder not in ([owner] if owner else (settings.default.name, *settings.agents)):
        raise bad_request("This budget has an account for each agent that it covers. Give the agent's name.")
    if budget.scope == "key" and not holder:
        raise bad_request("This budget has an account for each key. Name one as the list of budgets does.")
    return budget_cap(budget, owner, holder, now)
