"""Transfers by presigned URLs, against a real S3 server behind a proxy that counts and cuts."""

import logging
import random
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tdml.core import FormatError, MissingBlobError, digest_of
from tdml.crypto.encryption import encrypted_size, new_key
from tdml.rpc import NotYetError, RefusedError, bucket_service
from tdml.rpc.blob_routes import route_to
from tdml.rpc.bucket_http import BucketConnection, BucketError, BucketPolicy
from tdml.rpc.bucket_service import ADOPT, LOCATE, STAGE, PieceOffer, serve_bucket
from tdml.rpc.transfer import Offer, Wanted, serve_blobs
from tdml.storage import staging
from tdml.storage.folder import FolderStore
from tdml.storage.locations import open_store
from tdml.storage.vault import Vault
from tests.rpc.calls import MIB, wait_until
from tests.rpc.proxy import Proxy
from tests.storage.seaweed import s3_url, seaweed  # noqa: F401

KEY = new_key()


def data(size, seed=0):
    return random.Random(seed).randbytes(size)


@pytest.fixture
def near(tmp_path):
    return Vault(FolderStore(tmp_path / "near", synced=False), KEY)


@pytest.fixture
def site(node, s3_url, seaweed, monkeypatch):  # noqa: F811
    """The node's own requests to its bucket pass through `bucket` too."""
    bucket = node.enter_context(Proxy(urlsplit(seaweed["AWS_ENDPOINT_URL"]).port, record=False))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{bucket.endpoint}")
    store, port = open_store(s3_url), node.proxy()
    site = SimpleNamespace(bucket=bucket, port=port, allowed=True, time=0, peer=node.peer(via=port))
    site.far, site.staged = Vault(store.under("vault"), KEY), store.under("staging")
    site.staging = staging.Staging(site.staged, lambda: site.time)
    site.policy = BucketPolicy(trusted=frozenset([bucket.endpoint]))
    site.route = route_to(site.peer, site.policy)
    site.http = node.enter_context(closing(BucketConnection(site.policy, 30)))
    site.port_bytes = lambda: port.up.size_bytes + port.down.size_bytes

    def rule(*_):
        if not site.allowed:
            raise RefusedError("Not yours.")
        return site.far

    serve_blobs(node.listener, rule, rule)
    serve_bucket(node.listener, rule, rule, site.staging)
    return site


def stage(site, digest, size):
    request = PieceOffer(Offer("job", {digest: size}), 0)
    return site.peer.call(STAGE, request, timeout=30).by_digest.get(digest)


def adopt(site, digest, size):
    site.peer.call(ADOPT, Offer("job", {digest: size}), timeout=30)


def test_a_peer_with_no_bucket_is_asked_for_urls_once(node, near, tmp_path):
    far = Vault(FolderStore(tmp_path / "far", synced=False), KEY)
    serve_blobs(node.listener, lambda *_: far, lambda *_: far)
    peer, asked = node.peer(), []
    call, route = peer.call, route_to(peer, BucketPolicy())
    peer.call = lambda method, *rest, **more: asked.append(method) or call(method, *rest, **more)
    theirs, mine = [far.put(data(MIB, n)) for n in range(9)], near.put(data(MIB, 9))
    route.download("job", theirs, near, MIB, 30)
    route.upload("job", [mine], near)
    assert mine in far and all(digest in near for digest in theirs)
    assert (asked.count(LOCATE), asked.count(STAGE)) == (1, 0)


@pytest.mark.exhaustive
class TestWithABucket:
    def test_blobs_bypass_the_port_both_ways_and_no_url_is_logged(
        self, site, near, tmp_path, monkeypatch, caplog
    ):
        caplog.set_level(logging.INFO)
        monkeypatch.setattr(staging, "PIECE_BYTES", MIB)
        blobs = [b"", b"small", data(3 * MIB), *(data(MIB // 8, n) for n in range(1, 20))]
        digests = [near.put(blob) for blob in blobs]
        site.far.put(blobs[-1])
        site.route.upload("job", digests, near)
        assert not site.staged.names() and len(site.far.store.names()) == len(blobs)
        fresh = near.within(FolderStore(tmp_path / "fresh", synced=False))
        site.route.download("job", digests, fresh, 3 * MIB, 30)
        assert [fresh.get(digest) for digest in digests] == blobs
        assert site.port_bytes() < MIB / 8 and "X-Amz" not in caplog.text

    def test_a_cut_download_goes_on_from_its_byte_with_a_new_url(self, site, near, monkeypatch):
        digest = site.far.put(data(4 * MIB))
        monkeypatch.setattr(bucket_service, "URL_SECONDS", 2)
        before = site.bucket.down.size_bytes
        site.bucket.down.cut_after(3 * MIB)
        site.route.download("job", [digest], near, 4 * MIB, 30)
        assert site.bucket.down.cut_at is None and digest in near
        assert site.bucket.down.size_bytes - before < 5 * MIB and site.port_bytes() < MIB

    def test_a_cut_upload_sends_only_that_piece_again(self, site, near, monkeypatch):
        monkeypatch.setattr(staging, "PIECE_BYTES", MIB)
        digest, sent = near.put(data(4 * MIB)), []
        put = BucketConnection.put
        monkeypatch.setattr(BucketConnection, "put", lambda *args: sent.append(0) or put(*args))
        site.bucket.up.cut_after(5 * MIB // 2)
        site.route.upload("job", [digest], near)
        assert site.far.verify(digest) and len(sent) == 5 + 1 and site.port_bytes() < MIB

    def test_a_caller_that_has_lost_its_right_gets_no_url_and_its_last_one_expires(
        self, site, near, monkeypatch
    ):
        monkeypatch.setattr(bucket_service, "URL_SECONDS", 2)
        digest, other, mine = site.far.put(data(99)), site.far.put(b"other"), near.put(data(MIB))
        url = site.peer.call(LOCATE, Wanted("job", (digest,)), timeout=30).by_digest[digest]
        near.ingest(digest, site.http.get(url), 99)
        with pytest.raises(BucketError, match="status 403"):
            list(site.http.get(url.replace(digest, other)))
        with pytest.raises(BucketError):
            site.http.put(url, [b"x"], 1)
        site.http.put(stage(site, mine, MIB), near.ciphertext(mine), encrypted_size(MIB))
        site.allowed = False
        with pytest.raises(RefusedError, match="Not yours"):
            site.route.download("job", [other], near, 99, 30)
        with pytest.raises(RefusedError, match="Not yours"):
            adopt(site, mine, MIB)

        def expired():
            try:
                list(site.http.get(url))
            except BucketError as error:
                return "status 403" in str(error)
            return False

        wait_until(expired)
        assert site.far.verify(digest) and mine not in site.far

    def test_a_url_takes_the_declared_size_and_asking_again_gives_no_more_room(self, site):
        digest, size = digest_of(b"anything"), encrypted_size(1000)
        for wrong in (size + 1, size - 1):
            with pytest.raises(BucketError):
                site.http.put(stage(site, digest, 1000), [bytes(wrong)], wrong)
        assert not site.staged.names()
        for _ in range(3):
            site.http.put(stage(site, digest, 1000), [bytes(size)], size)
        assert site.staged.used_bytes() == size
        with pytest.raises(RefusedError, match="has no piece 1"):
            site.peer.call(STAGE, PieceOffer(Offer("job", {digest: 1000}), 1), timeout=30)

    def test_what_is_staged_counts_only_if_it_is_the_blob(self, site, near):
        digest, other = near.put(data(1000)), near.put(data(1000, 1))
        with pytest.raises(RefusedError, match="not the blob"):
            adopt(site, digest, 1000)
        site.http.put(stage(site, digest, 1000), near.ciphertext(other), encrypted_size(1000))
        with pytest.raises(RefusedError, match="not the blob"):
            adopt(site, digest, 1000)
        assert digest not in site.far and not site.staged.names()

    def test_writing_again_changes_nothing_once_a_blob_is_checked(self, site, near, monkeypatch):
        digest, size, move = near.put(data(1000)), encrypted_size(1000), Vault.move
        site.http.put(url := stage(site, digest, 1000), near.ciphertext(digest), size)

        def overwrite_and_move(*arguments):
            site.http.put(url, [bytes(size)], size)
            move(*arguments)

        monkeypatch.setattr(Vault, "move", overwrite_and_move)
        adopt(site, digest, 1000)
        site.http.put(url, [bytes(size)], size)
        adopt(site, digest, 1000)
        assert site.far.get(digest) == data(1000) and stage(site, digest, 1000) is None

    def test_idle_uploads_are_deleted_even_after_a_restart(self, site):
        idle, busy, size = digest_of(b"idle"), digest_of(b"busy"), encrypted_size(1)
        for digest in (idle, busy):
            site.http.put(stage(site, digest, 1), [bytes(size)], size)
        site.time += staging.IDLE_SECONDS + 1
        stage(site, busy, 1)
        site.staging.sweep()
        assert len(site.staged.names()) == 1
        restarted = staging.Staging(site.staged, lambda: site.time)
        restarted.sweep()
        assert site.staged.names()
        site.time += staging.IDLE_SECONDS + 1
        restarted.sweep()
        assert not site.staged.names()

    @pytest.mark.parametrize("policy", [BucketPolicy(), BucketPolicy(enabled=False)])
    def test_a_node_that_may_not_use_the_bucket_uses_the_port(self, site, near, policy):
        theirs, mine = site.far.put(data(MIB)), near.put(data(MIB, 1))
        route_to(site.peer, policy).download("job", [theirs], near, MIB, 30)
        route_to(site.peer, policy).upload("job", [mine], near)
        assert theirs in near and mine in site.far and site.port_bytes() > 2 * MIB

    def test_a_node_that_cannot_reach_the_bucket_uses_the_port(self, site, near, monkeypatch):
        digest = site.far.put(data(MIB))
        with Proxy(None) as gone:
            pass
        url = f"http://{gone.endpoint}/blob"
        monkeypatch.setattr(site.staging, "url_to_read", lambda *_: url)
        route = route_to(site.peer, BucketPolicy(trusted=frozenset([gone.endpoint])))
        route.download("job", [digest], near, MIB, 30)
        assert digest in near and site.port_bytes() > MIB

    def test_damage_and_size_limits_show_as_they_do_at_the_port(self, site, near):
        damaged, large = site.far.put(data(1000)), site.far.put(data(MIB))
        site.far.store.write(site.far.stored_name(damaged), bytes(encrypted_size(1000)))
        with pytest.raises(NotYetError, match="damaged"):
            site.route.download("job", [damaged], near, MIB, 30)
        with pytest.raises(MissingBlobError):
            site.route.download("job", [damaged], near, MIB, 30)
        with pytest.raises(FormatError, match="over its limit"):
            site.route.download("job", [large], near, 1000, 30)
        assert not near.store.used_bytes()
