"""Encrypts Secrets and tokens on disk, and finds the key to do it with."""

from __future__ import annotations

import hmac
import os
import secrets
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kubewire.errors import ConfigError, MachineError, blaming, describe
from kubewire.runtime.files import replace_file

CREDENTIAL = "yurthub-cache-key"
_SHORTEST, _LONGEST = 32, 4096
_NONCE = 12


class Cipher:
    """Encrypts and decrypts objects' bodies with AES-GCM, under one key."""

    def __init__(self, material: bytes) -> None:
        self.id = hmac.digest(material, b"id", "sha256")[:8].hex()
        self._cipher = AESGCM(hmac.digest(material, b"bodies", "sha256"))

    def encrypt(self, body: bytes, place: bytes) -> bytes:
        """Encrypts a body. `place` binds it to its row, so that it cannot be moved to another owner's entry."""
        nonce = os.urandom(_NONCE)
        return nonce + self._cipher.encrypt(nonce, body, place)

    def decrypt(self, sealed: bytes, place: bytes) -> bytes | None:
        """Decrypts a body. Returns None if it has been altered."""
        try:
            return self._cipher.decrypt(sealed[:_NONCE], sealed[_NONCE:], place)
        except (InvalidTag, ValueError):
            return None


class Keyring:
    """Chooses the cache's encryption key.

    That is the operator's key if there is one. Otherwise the hub generates its own, and stores it outside the cache.
    """

    def __init__(self, given: Path | None, root_dir: Path, *, may_change: bool = True) -> None:
        """`may_change` allows saving a new key and retiring the old one, which only a hub should do.

        Raises ConfigError.
        """
        self._own_file = root_dir / "cache.key"
        self.unsaved = b""
        own, unreadable = None, ""
        try:
            own = Cipher(_read(self._own_file))
        except MachineError as error:  # the file may be intact, so it must not be replaced
            unreadable = str(error) if os.path.lexists(self._own_file) else ""
        except ConfigError:
            pass
        self.problem = ""
        if given := given or _systemd_credential():
            try:
                self.current = Cipher(_read(given))
            except MachineError as error:
                raise ConfigError(str(error)) from None
        elif own:
            self.current = own
        else:
            made = secrets.token_hex(32).encode()
            self.current, self.unsaved = Cipher(made), made if may_change and not unreadable else b""
            self.problem = unreadable
        self._seals = {seal.id: seal for seal in (own, self.current) if seal}
        self.earlier = own if own and may_change and own.id != self.current.id else None
        """The hub's own key, when the operator's has just taken its place."""

    def find(self, seal_id: str) -> Cipher | None:
        return self._seals.get(seal_id)

    def save(self) -> str:
        """Writes the key that the hub has generated. Returns the reason if that fails, or else ""."""
        try:
            self._own_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_file(self._own_file, self.unsaved + b"\n")
        except OSError as error:
            return f"{self._own_file}: {describe(error)}"
        self.unsaved = b""
        return ""

    def retire_earlier(self) -> None:
        """Deletes the hub's own key, once the cache has been re-encrypted with the operator's. Raises OSError."""
        self._own_file.unlink(missing_ok=True)
        self.earlier = None


def _systemd_credential() -> Path | None:
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    return Path(folder, CREDENTIAL) if folder and os.path.exists(Path(folder, CREDENTIAL)) else None


def _read(path: Path) -> bytes:
    with blaming(path, OSError, raises=MachineError), path.open("rb") as file:
        material = file.read(_LONGEST + 1)
    if not _SHORTEST <= len(material) <= _LONGEST or len(material.strip()) < _SHORTEST // 2:
        raise ConfigError(f"{path}: the cache's key must be {_SHORTEST} to {_LONGEST} random bytes")
    return material.removeprefix(b"\xef\xbb\xbf").strip()  # so that saving it in an editor does not change it
