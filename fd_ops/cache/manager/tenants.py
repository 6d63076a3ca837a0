"""Whose blocks are whose, so that those of one `cache_salt` can be purged."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from hashlib import sha256
from weakref import WeakValueDictionary


class SaltedKey(bytes):
    """The key that a store with a `purge` method gets for a block with a `cache_salt`.

    Attributes:
        salt_id: 32 hexadecimal digits, which are the same for a salt in every process and model.
    """

    salt_id: str

    def __new__(cls, key: bytes, salt_id: str = "") -> SaltedKey:
        self = super().__new__(cls, key)
        self.salt_id = salt_id
        return self


def salted(key: bytes, salt_id: str | None) -> bytes:
    return key if salt_id is None else SaltedKey(key, salt_id)


def salt_id_of(key: bytes) -> str | None:
    return key.salt_id if isinstance(key, SaltedKey) else None


class Tenant:
    """The requests with one salt, up to its next purge. By default, those without a salt."""

    def __init__(self, salt_id: str | None = None, stored: bool = False) -> None:
        self.salt_id = salt_id
        self.number = 0 if salt_id is None else 1 + int(salt_id[:15], 16)
        self.purged = False
        self.stored_salt_id = salt_id if stored else None

    def marked(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        """Its keys as a mover must get them."""
        return [salted(key, self.salt_id) for key in keys] if self.stored_salt_id else keys


NO_TENANT = Tenant()


class Tenants:
    """It keeps a tenant only while a request or an unfinished purge has it. Any thread may ask."""

    def __init__(self, stored: bool) -> None:
        self._stored = stored
        self._current: WeakValueDictionary[str, Tenant] = WeakValueDictionary()
        self._barred: dict[str, Tenant] = {}
        self._lock = threading.RLock()

    def of(self, salt: str | None) -> Tenant:
        if salt is None:
            return NO_TENANT
        with self._lock:
            if (tenant := self._current.get(salt)) is None:
                digest = sha256(b"fd-ops salt id 1" + salt.encode("utf-8", "surrogatepass"))
                tenant = self._current[salt] = Tenant(digest.hexdigest()[:32], self._stored)
            return tenant

    def bar(self, salt: str) -> Tenant:
        """Marks the salt's requests as purged, and so are its new ones until `admit`."""
        with self._lock:
            tenant = self._barred[salt] = self.of(salt)
            tenant.purged = True
            return tenant

    def is_barred(self, salt: str, tenant: Tenant) -> bool:
        return self._barred.get(salt) is tenant

    def admit(self, salt: str, purged: Tenant) -> None:
        with self._lock:
            if self.is_barred(salt, purged):
                del self._barred[salt], self._current[salt]
