"""The inputs of a keystore's key derivation: the password, and the work that it asks for."""

import unicodedata
from collections.abc import Iterator
from typing import Any

_MOST = {"dklen": 128, "c": 10_000_000, "n": 2**23, "r": 256, "p": 256}
"""Wallets ask for 32 bytes, and for up to a million rounds of PBKDF2."""
_MOST_SCRYPT_BYTES = 2**30
_MOST_SCRYPT_WORK = 2**24
"""n * r * p. Geth's standard is an eighth of this."""


def password_forms(password: str) -> list[str]:
    """As given, then the other ways in which the same characters are stored.

    Keystores hash bytes. Systems and editors store an accent in one code point or in two, and some
    wallets normalise a password first.
    """
    forms = (unicodedata.normalize(form, password) for form in ("NFC", "NFD", "NFKC", "NFKD"))
    return list(dict.fromkeys([password, *forms]))


def absurd_cost(keystore: dict[str, Any]) -> str | None:
    """Names a setting that would take minutes or gigabytes, or that is no whole number."""
    for settings in _settings_in(keystore):
        for name, most in _MOST.items():
            if type(value := settings.get(name, 1)) is not int or not 1 <= value <= most:
                return f"its {name} is not a whole number from 1 to {most:,}"
        n, r, p = (settings.get(name, 1) for name in "nrp")
        if 128 * n * r > _MOST_SCRYPT_BYTES or n * r * p > _MOST_SCRYPT_WORK:
            return f"scrypt with n={n}, r={r} and p={p} takes too much memory or time"
    return None


def _settings_in(section: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """eth-keyfile reads keys in any letter case, and version 4 calls these `params`."""
    for name, value in section.items():
        if isinstance(value, dict):
            if name.lower() in ("kdfparams", "params"):
                yield {key.lower(): each for key, each in value.items()}
            yield from _settings_in(value)
