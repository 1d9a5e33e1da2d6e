"""The admin token, and how local commands find it."""

import json
import os
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path

from proxy.ledger.open import ledger_path, state_folder

VARIABLE = "LOOPFUSE_ADMIN_TOKEN"


def token_file(ledger: str | None) -> Path:
    path = ledger_path(ledger)
    return (path.parent if path else state_folder()).resolve() / "admin-token"


def obtain_token(path: Path) -> str:
    if token := os.environ.get(VARIABLE, "").strip():
        return token
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+", opener=partial(os.open, mode=0o600)) as file:
        file.seek(0)
        if not (token := file.read().strip()):
            print(token := secrets.token_urlsafe(24), file=file)
    return token


def announce(url: str, token_path: Path) -> None:
    with suppress(OSError):  # a convenience, which a read-only home must not turn into a failure
        state_folder().mkdir(parents=True, exist_ok=True)
        (state_folder() / "last-served.json").write_text(
            json.dumps({"version": 1, "url": url, "token_file": str(token_path)})
        )


def last_served() -> dict[str, str]:
    try:
        return dict(json.loads((state_folder() / "last-served.json").read_text()))
    except (OSError, ValueError):
        return {}
