import pickle
import random
from itertools import chain, repeat

import pytest

from tdml.core import FormatError, MissingBlobError, digest_of
from tdml.crypto.encryption import encrypt_stream, new_key
from tdml.storage.folder import FolderStore
from tdml.storage.vault import Vault
from tests.storage.damage import flip

KEY = new_key()


@pytest.fixture
def vault(tmp_path):
    return Vault(FolderStore(tmp_path / "mine"), KEY)


@pytest.fixture
def other(tmp_path):
    return Vault(FolderStore(tmp_path / "other"), KEY)


@pytest.mark.parametrize("size", [0, 1, 16383, 16384, 2**20 - 1085, 2**20, 2**21 + 1])
def test_a_blob_is_named_by_its_plaintext(vault, size):
    data = random.randbytes(size)
    digest = vault.put(iter([data[:5], data[5:]]))
    assert digest == digest_of(data) and digest in vault
    assert (vault.get(digest), vault.size(digest)) == (data, size)
    vault.delete(digest)
    assert digest not in vault
    for ask in (vault.get, vault.size, lambda digest: list(vault.ciphertext(digest))):
        with pytest.raises(MissingBlobError, match=digest):
            ask(digest)


def test_a_vault_can_be_pickled_and_hides_its_key(vault):
    assert pickle.loads(pickle.dumps(vault)).get(vault.put(b"data")) == b"data"
    assert repr(vault) == f"Vault({vault.store!r})"


def test_vaults_with_different_keys_share_a_store_unaware(vault):
    neighbour = Vault(vault.store, new_key())
    digest = vault.put(b"data")
    assert digest not in neighbour
    neighbour.put(b"data")
    assert vault.get(digest) == neighbour.get(digest) == b"data"


@pytest.mark.parametrize(
    "damage",
    [
        lambda sealed: b"",
        lambda sealed: sealed[:-1],
        lambda sealed: sealed[:70] + bytes(20) + sealed[90:],
        lambda sealed: b"".join(encrypt_stream(KEY, [b"another blob"], b"blob")),
    ],
)
def test_a_damaged_blob_goes_missing_so_that_it_is_fetched_again(vault, damage):
    digest = vault.put(bytes(100))
    [path] = vault.store.path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(MissingBlobError, match="damaged"):
        vault.get(digest)
    assert digest not in vault


@pytest.mark.parametrize("read", [Vault.get, Vault.verify])
def test_any_flipped_bit_is_mended_from_the_second_copy(tmp_path, read):
    stores = [FolderStore(tmp_path / name, synced=False) for name in ("first", "second")]
    vault = Vault(stores[0], KEY, stores[1], "models")
    digest = vault.put(b"data")
    [first], [second] = (store.path.iterdir() for store in stores)
    sound, expected = first.read_bytes(), read(vault, digest)
    for bit in range(8 * len(sound)):
        flip(first, bit)
        assert (read(vault, digest), first.read_bytes()) == (expected, sound)
    first.unlink()
    assert digest in vault and read(vault, digest) == expected
    flip(first)
    flip(second)
    with pytest.raises(MissingBlobError, match="damaged") as raised:
        read(vault, digest)
    assert (raised.value.vault, raised.value.digest, digest in vault) == ("models", digest, False)


def test_scrubbing_mends_a_second_copy_that_no_read_looks_at(tmp_path):
    stores = [FolderStore(tmp_path / name, synced=False) for name in ("first", "second")]
    vault = Vault(stores[0], KEY, stores[1])
    digest = vault.put(b"data")
    [first], [second] = (store.path.iterdir() for store in stores)
    for harm in (flip, type(second).unlink):
        harm(second)
        vault.scrub(digest)
        flip(first)
        assert vault.get(digest) == b"data"


def test_a_blob_from_a_later_release_is_kept(vault):
    digest = vault.put(b"data")
    [path] = vault.store.path.iterdir()
    path.write_bytes(b"TDML\x02" + path.read_bytes()[5:])
    with pytest.raises(FormatError, match="Upgrade"):
        vault.get(digest)
    assert digest in vault


def test_ingesting_keeps_the_sealed_bytes_unchanged(vault, other):
    digest = other.put(bytes(50_000))
    vault.ingest(digest, other.ciphertext(digest), 50_000)
    assert b"".join(vault.ciphertext(digest, 9)) == b"".join(other.ciphertext(digest))[9:]


def test_a_blob_that_fails_a_check_never_appears(vault, other):
    digest, stranger = other.put(bytes(100)), Vault(other.store, new_key())
    endless = encrypt_stream(KEY, repeat(bytes(1000)), b"blob")
    for pieces, limit_bytes, cause in [
        (other.ciphertext(digest), 99, "99-byte limit"),
        (endless, 100_000, "100,000-byte limit"),
        (other.ciphertext(other.put(b"else")), 100, "another digest"),
        (stranger.ciphertext(stranger.put(bytes(100))), 100, "Cannot decrypt"),
        (chain(other.ciphertext(digest), [b"x"]), 200, "Cannot decrypt"),
        ([], 100, "Cannot decrypt"),
    ]:
        with pytest.raises(FormatError, match=cause):
            vault.ingest(digest, pieces, limit_bytes)
        assert digest not in vault and vault.store.used_bytes() == 0


def test_only_a_digest_names_a_blob(vault):
    with pytest.raises(FormatError, match="not a digest"):
        vault.get("../key.json")
