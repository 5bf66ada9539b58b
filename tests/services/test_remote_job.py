from types import SimpleNamespace

from tdml.core import encode
from tdml.protocol.metadata import Hardware, Listing
from tdml.rpc.transfer import serve_blobs
from tdml.services.directory import Directory
from tdml.services.job_vaults import MODELS, JobVaults
from tdml.services.remote_job import BULK_BYTES, RemoteJob
from tdml.storage.folder import FolderStore
from tests.node.validator.test_deadlines import HIRING
from tests.rpc.calls import Node


def test_only_a_long_upload_takes_a_connection_of_its_own(tmp_path):
    own = JobVaults.create(FolderStore(tmp_path / "own", synced=False), 0)
    theirs = own[MODELS].within(FolderStore(tmp_path / "theirs", synced=False))
    with Node() as node:
        serve_blobs(node.listener, lambda *_: theirs, lambda *_: theirs)
        wire = node.proxy()
        listing = Listing(b"", Hardware("cpu", 1, 1, 1.0), wire.endpoint, node.identity.certificate)
        nodes = {HIRING.validator: SimpleNamespace(listing=encode(listing))}
        directory = Directory(node.wallet, lambda: nodes)
        node.callback(directory.close)
        remote = RemoteJob(HIRING, None, None, directory, own.store)
        remote.vaults = own
        for size_bytes, connections in ((1000, 1), (BULK_BYTES, 2), (BULK_BYTES + 1, 2)):
            remote.give_back(MODELS, digest := own[MODELS].put(bytes(size_bytes)))
            assert theirs.verify(digest) == size_bytes and wire.connections == connections
