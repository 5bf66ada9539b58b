import hashlib
import os
import random

from tdml.wallet import Wallet


def seeded_wallet():
    """A new wallet at each call: the same ones in every run, and other ones in another test."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    return Wallet(hashlib.sha256(test.encode() + random.randbytes(32)).digest())
