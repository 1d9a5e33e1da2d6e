"""The admin token, and how local commands find it."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from proxy.ledger.open import ledger_path, state_folder
from proxy.policy.settings import key_digest

VARIABLE = "LOOPFUSE_ADMIN_TOKEN"
VIEWER_VARIABLE = "LOOPFUSE_VIEWER_TOKEN"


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


def ledger_print(ledger: str | None) -> str:
    """A Redis URL may hold a password."""
    path = ledger_path(ledger)
    return key_digest(str(path.resolve() if path else ledger))


@contextmanager
def announced(url: str, token_path: Path, ledger: str | None) -> Iterator[None]:
    """A convenience, which a read-only home must not turn into a failure."""
    note = state_folder() / "running" / f"{os.getpid()}.json"
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps({"url": url, "token_file": str(token_path), "ledger": ledger_print(ledger)}))
    try:
        yield
    finally:
        with suppress(OSError):
            note.unlink()


def running_here(ledger: str | None = None) -> dict[str, Path]:
    """Each live proxy's URL and token file, the newest first. Given a ledger, only of those that use it."""
    found: dict[str, Path] = {}
    for note in sorted((state_folder() / "running").glob("*.json"), key=os.path.getmtime, reverse=True):
        with suppress(OSError, ValueError, KeyError):
            os.kill(int(note.stem), 0)  # sends nothing; fails if the proxy was killed and left its note
            proxy = json.loads(note.read_text())
            if not ledger or proxy["ledger"] == ledger_print(ledger):
                found.setdefault(proxy["url"], Path(proxy["token_file"]))
    return found
