import random
import tracemalloc

import pytest
import torch

from tdml.core import FormatError, MissingBlobError, digest_of, tensors
from tdml.crypto.encryption import new_key
from tdml.rpc import PeerUnreachableError, RefusedError, transfer
from tdml.rpc.transfer import download, serve_blobs, upload
from tdml.storage.folder import FolderStore
from tdml.storage.vault import Vault
from tests.rpc.calls import MIB, wait_until
from tests.wallets import seeded_wallet

KEY = new_key()


@pytest.fixture
def near(tmp_path):
    return Vault(FolderStore(tmp_path / "near", synced=False), KEY)


@pytest.fixture
def far(tmp_path, node):
    vault = Vault(FolderStore(tmp_path / "far", synced=False), KEY)

    def rule(caller, scope, blobs):
        node.heard.append(blobs)
        if (caller, scope) != (node.wallet.address, "job"):
            raise RefusedError("Not yours.")
        return vault

    serve_blobs(node.listener, rule, rule)
    return vault


def test_many_blobs_move_in_few_calls(node, near, far, monkeypatch):
    monkeypatch.setattr(transfer, "MAX_BLOBS_PER_CALL", 60)
    blobs = [random.randbytes(size) for size in range(100)]
    digests = [far.put(blob) for blob in blobs]
    download(node.peer(), "job", digests * 2, near, limit_bytes=99)
    assert [len(asked) for asked in node.heard] == [60, 40]
    far.store.delete_prefix()
    upload(node.peer(), "job", digests * 2, near)
    assert [far.get(digest) for digest in digests] == blobs
    assert node.heard[-1] == {digest_of(blob): len(blob) for blob in blobs[60:]}


def test_blobs_that_the_other_side_has_do_not_travel(node, near, far):
    shared, proxy = near.put(bytes(MIB)), node.proxy()
    far.put(bytes(MIB))
    mine, theirs = near.put(b"mine"), far.put(b"theirs")
    upload(node.peer(via=proxy), "job", [shared, mine], near)
    download(node.peer(via=proxy), "job", [shared, theirs], near, limit_bytes=MIB)
    assert mine in far and theirs in near and len(proxy.traffic) < MIB / 10


def test_a_marker_is_neither_in_the_traffic_nor_on_disk(node, near, far, tmp_path):
    marker, proxy = b"planted-marker", node.proxy()
    sent, fetched = near.put(marker * 1000), far.put(marker * 2000)
    upload(node.peer(via=proxy), "job", [sent], near)
    download(node.peer(via=proxy), "job", [fetched], near, limit_bytes=MIB)
    assert marker in far.get(sent) and marker in near.get(fetched)
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) == 4 and len(proxy.traffic) > 3000 * len(marker)
    assert not any(marker in data for data in [proxy.traffic, *files])


def test_the_rules_decide_who_reads_and_writes(node, near, far):
    mine, theirs = near.put(b"mine"), far.put(b"theirs")
    for peer, scope in [(node.peer(wallet=seeded_wallet()), "job"), (node.peer(), "other job")]:
        with pytest.raises(RefusedError, match="Not yours"):
            upload(peer, scope, [mine], near)
        with pytest.raises(RefusedError, match="Not yours"):
            peer.stream(
                transfer.PUT, transfer.Offer(scope, {mine: 4}), near.ciphertext(mine), timeout=5
            )
        with pytest.raises(RefusedError, match="Not yours"):
            download(peer, scope, [theirs], near, limit_bytes=MIB)
    assert mine not in far and theirs not in near


def test_a_missing_or_oversized_blob_is_named(node, near, far):
    absent, large = digest_of(b"absent"), far.put(bytes(1001))
    with pytest.raises(MissingBlobError, match=absent):
        download(node.peer(), "job", [absent], near, limit_bytes=1000)
    with pytest.raises(FormatError, match="1,001 bytes, over its limit of 1,000"):
        download(node.peer(), "job", [large], near, limit_bytes=1000)
    assert near.store.used_bytes() == 0


def test_a_blob_unlike_its_offer_is_refused(node, near, far):
    digest = near.put(bytes(100))
    for sizes in ({digest: 99}, {digest: 101}, {digest: 2**40}, {digest_of(b"else"): 100}):
        with pytest.raises(RefusedError):
            offer = transfer.Offer("job", sizes)
            node.peer().stream(transfer.PUT, offer, near.ciphertext(digest), timeout=5)
    assert far.store.used_bytes() == 0


def test_a_download_resumes_inside_a_blob(node, near, far):
    data, proxy = random.randbytes(12 * MIB), node.proxy()
    digests = [far.put(b"before"), far.put(data), far.put(b"after")]
    proxy.on_cut = lambda: proxy.down.cut_after(5 * MIB)  # so no one connection can carry it
    proxy.on_cut()
    download(node.peer(via=proxy), "job", digests, near, limit_bytes=len(data))
    assert [near.get(digest) for digest in digests] == [b"before", data, b"after"]
    assert proxy.connections >= 3


def test_a_download_survives_the_blob_being_sealed_afresh_during_a_cut(node, near, far):
    data, proxy = random.randbytes(6 * MIB), node.proxy()
    digest = far.put(data)
    proxy.on_cut = lambda: far.put(data)
    proxy.down.cut_after(4 * MIB)
    download(node.peer(via=proxy), "job", [digest], near, limit_bytes=len(data))
    assert near.get(digest) == data


def test_an_upload_resumes_with_the_unfinished_blob(node, near, far):
    blobs, proxy = [random.randbytes(MIB) for _ in range(10)], node.proxy()
    digests = [near.put(blob) for blob in blobs]
    proxy.bytes_per_second = 50 * MIB
    proxy.up.cut_after(7 * MIB)
    upload(node.peer(via=proxy), "job", digests, near)
    assert [far.get(digest) for digest in digests] == blobs
    assert proxy.connections == 2 and len(node.heard[-1]) < len(blobs)
    wait_until(lambda: len(list(far.store.path.iterdir())) == len(blobs))


def test_a_transfer_that_gets_nowhere_gives_up(node, near, far):
    mine, theirs, proxy = near.put(bytes(2 * MIB)), far.put(b"theirs"), node.proxy()
    proxy.on_cut = lambda: proxy.up.cut_after(MIB)
    proxy.on_cut()
    with pytest.raises(PeerUnreachableError):
        upload(node.peer(via=proxy), "job", [mine], near, retry_seconds=0.2)
    node.listener.stop()
    with pytest.raises(PeerUnreachableError):
        download(node.peer(), "job", [theirs], near, limit_bytes=MIB, retry_seconds=0.2)


@pytest.mark.exhaustive
def test_a_tensor_over_2_gib_streams_in_little_memory(node, near, far):
    count = 2**28 + 1000
    weight, peer = torch.arange(count), node.peer()
    assert weight.nbytes > 2**31
    tracemalloc.start()
    try:
        digest = near.put(tensors.pack({"w": weight}))
        upload(peer, "job", [digest], near)
        near.delete(digest)
        download(peer, "job", [digest], near, limit_bytes=2**32)
        far.delete(digest)
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
        tracemalloc.stop()
        assert torch.equal(tensors.unpack(near.get(digest))["w"], weight)
    finally:
        tracemalloc.stop()
        near.store.delete_prefix()
        far.store.delete_prefix()
