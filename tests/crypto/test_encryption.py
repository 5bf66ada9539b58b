import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdml.core import FormatError
from tdml.crypto.encryption import (
    Decryptor,
    encrypt_stream,
    encrypt_to,
    encrypted_size,
    new_key,
    plain_size,
)
from tdml.crypto.keys import Identity
from tests.wallets import seeded_wallet

KEY = bytes(range(32))


def encrypt(data):
    return b"".join(encrypt_stream(KEY, [data], b"here"))


def decrypt(*pieces, key=KEY, context=b"here"):
    decryptor = Decryptor(key, context)
    return b"".join(map(decryptor.update, pieces)) + decryptor.finalize()


def test_only_the_recipient_opens_an_encrypted_key_and_only_in_its_context():
    recipient, key = Identity(seeded_wallet()), new_key()
    ciphertext = encrypt_to(recipient.sealing_key, key, b"job 1")
    assert key not in ciphertext and recipient.decrypt(ciphertext, b"job 1") == key
    for identity, data, context in [
        (Identity(seeded_wallet()), ciphertext, b"job 1"),
        (recipient, ciphertext, b"job 2"),
        *((recipient, ciphertext[:size], b"job 1") for size in range(len(ciphertext))),
    ]:
        with pytest.raises(FormatError, match="Cannot decrypt"):
            identity.decrypt(data, context)


@pytest.mark.parametrize("public_key", [b"", b"short", bytes(32)])
def test_a_bad_public_key_is_a_format_error(public_key):
    with pytest.raises(FormatError, match="no X25519 key"):
        encrypt_to(public_key, b"secret", b"")


@pytest.mark.parametrize("size", [0, 1, 16383, 16384, 16385, 32768, 2**20, 2**20 + 1])
def test_a_stream_opens_however_it_is_cut_and_its_size_is_known_in_advance(size):
    data = random.randbytes(size)
    ciphertext = encrypt(data)
    assert decrypt(ciphertext[:2], b"", ciphertext[2:9], ciphertext[9:70], ciphertext[70:]) == data
    assert (len(ciphertext), size) == (encrypted_size(size), plain_size(len(ciphertext)))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, encrypted_size(40_000) - 1))
def test_a_stream_with_a_flipped_missing_or_extra_byte_does_not_open(place):
    ciphertext = encrypt(bytes(40_000))
    flipped = ciphertext[:place] + bytes([ciphertext[place] ^ 1]) + ciphertext[place + 1 :]
    for damaged in (flipped, ciphertext[:place], ciphertext + b"\0"):
        with pytest.raises(FormatError):
            decrypt(damaged)


def test_a_stream_opens_only_with_its_key_and_context():
    for wrong in ({"key": new_key()}, {"context": b"there"}):
        with pytest.raises(FormatError, match="Cannot decrypt"):
            decrypt(encrypt(b"secret"), **wrong)


def test_an_unknown_version_gets_a_clear_message():
    with pytest.raises(FormatError, match=r"format version 2.*Upgrade"):
        decrypt(b"TDML\x02" + encrypt(b"secret")[5:])


def test_a_stream_encrypted_by_the_first_release_opens():
    ciphertext = bytes.fromhex(
        "54444d4c01db37c9d4b293a9cf341ca35a8b00034890f1d7b4da6a2ac0372873ff7689b3533adf2742"
        "645d5a0d446deadd018b834cd11e206266837cbb453359a376ed2372107b140231d8666d5416f155"
    )
    assert decrypt(ciphertext) == b"kept"
