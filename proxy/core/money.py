"""Money is an integer count of nanodollars, billionths of a US dollar."""

from decimal import Decimal

NANO = 10**9


def nanousd(usd: Decimal) -> int:
    return int(usd * NANO)


def usd_text(amount: int) -> str:
    """The exact amount as a plain decimal, without trailing zeros."""
    whole, fraction = divmod(amount, NANO)
    return f"{whole}.{fraction:09d}".rstrip("0").rstrip(".")


def dollars(amount: int) -> str:
    """For people: cents, or four decimals and more where cents would hide the amount."""
    if amount >= NANO or amount % (NANO // 100) == 0:
        return f"${amount / NANO:,.2f}"
    return f"${amount / NANO:.4f}" if amount >= NANO // 1000 else f"${amount / NANO:.6f}"
