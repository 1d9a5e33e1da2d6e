"""A budget for thinking must stay below the output limit, in whichever field a provider takes it."""

from proxy.core.json import Json, as_count, as_dict

LEAST_BUDGET = 1024
_BUDGETS = (("thinking", "budget_tokens"), ("reasoning", "max_tokens"))
_COUNTS = ("thinking_budget", "min_tokens")  # vLLM holds the second to the same rule


def budgets_below(fields: Json, limit: int | None) -> Json:
    """Top-level changes for a limit that we set. Where the least budget doesn't fit, thinking is not asked for."""
    changes: Json = {}
    for name, key in _BUDGETS:
        if limit and as_count((setting := as_dict(fields.get(name))).get(key)) >= limit:
            changes[name] = setting | {key: max(LEAST_BUDGET, limit * 3 // 4)} if limit > LEAST_BUDGET else None
    for name in _COUNTS:
        if limit and as_count(fields.get(name)) >= limit:
            changes[name] = max(1, limit * 3 // 4)
    return changes
