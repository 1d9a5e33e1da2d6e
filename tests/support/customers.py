"""A product with a free plan, whose calls also tell the provider their customer."""

from urllib.parse import quote

POLICY = {
    "tags": ["customer", "feature", "plan"],
    "budgets": [
        {"name": "free-plan", "scope": "tag", "tag": "customer", "when": {"plan": "free"},
         "window": "month", "max_usd": 0.5}
    ],
    "loops": {"openings_per_minute": None},
}  # fmt: skip
AWKWARD = ["Müller/Söhne", "two\nlines\tand, a=b", "~{100%25}*[?]\\", "=cmd|' /C calc'!A0", "\0😀"]


def as_customer(customer, plan="free", **tags):
    tags = {"customer": customer, "plan": plan} | tags
    header = ", ".join(f"{name}={quote(value, safe='')}" for name, value in tags.items())
    return {"headers": {"x-loopfuse-tags": header}, "billed_to": customer}


def bill_of(provider, customer):
    return sum(seen.cost for seen in provider.seen if seen.body.get("billed_to") == customer)
