"""The keys that operators have issued, as the journal `keys` holds them."""

import secrets
from collections.abc import Iterable

from msgspec import Struct, json
from msgspec.structs import replace

from proxy.core.clock import NEVER
from proxy.core.tags import Tags
from proxy.ledger.journals import Journals, Record
from proxy.policy.changes import KEY_ID_LENGTH


class IssuedKey(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One state of one key. Of the records with one digest, the last stands."""

    id: str = ""  # of the record
    digest: str  # the key's SHA-256, in hex
    name: str = ""  # empty once the key has been erased
    agent: str = ""
    tags: Tags = {}
    issued_at: float = 0
    expires_at: float = NEVER
    revoked_at: float | None = None

    @property
    def short_id(self) -> str:
        """By which people know the key."""
        return self.digest[:KEY_ID_LENGTH]

    def status(self, now: float) -> str:
        if self.revoked_at is not None:
            return "revoked"
        return "live" if now < self.expires_at else "expired"


issued_key_from = json.Decoder(IssuedKey).decode


async def save_keys(journals: Journals, keys: Iterable[IssuedKey]) -> None:
    numbered = [replace(key, id=secrets.token_hex(8)) for key in keys]
    await journals.append("keys", [Record(key.id, json.encode(key)) for key in numbered])
