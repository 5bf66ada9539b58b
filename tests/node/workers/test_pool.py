"""A daemon takes nothing from a worker but data of the type that it expects."""

import math
import pickle
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec import msgpack

from tdml.chain.connection import ChainError
from tdml.core import FormatError, StorageError, TdmlError
from tdml.crypto.encryption import DecryptionError
from tdml.modes.parameter_server.assembly import UncoveredError
from tdml.proof.executor import (
    InlineExecutor,
    OutOfMemoryError,
    WorkerDiedError,
    WorkerError,
    WorkerStartError,
    is_out_of_memory,
)
from tdml.proof.trace import Envelope
from tdml.protocol.terms import Role
from tdml_node.settings import NodeSettings
from tdml_node.workers import compiling, replies
from tdml_node.workers.forkserver import ForkServer
from tdml_node.workers.pool import MAX_CRASHES, ProcessPool, Worker
from tests.end_to_end.networks import shared_fork_server
from tests.node.workers import work

SETTINGS = NodeSettings(
    role=Role.VALIDATOR, home=Path(), rpc_url="", contract="", password="", memory_bytes=2**29
)


@pytest.fixture
def worker():
    with closing(Worker(shared_fork_server(), SETTINGS)) as started:
        yield started


def test_tensors_and_values_that_are_not_finite_arrive_whole(worker):
    nan, infinity, values, sketches = worker.call(work.extremes)
    assert math.isnan(nan) and infinity == math.inf
    torch.testing.assert_close(values, work.extremes()[2], equal_nan=True)
    torch.testing.assert_close(sketches[3].sample, values.float(), equal_nan=True)
    assert not sketches[3].finite
    assert worker.call(partial(work.echo, b"bound")) == b"bound"


@pytest.mark.parametrize(
    "pieces", [[], [b"header", bytes(range(256)) * 40_000]], ids=["bare", "10MB"]
)
def test_a_transport_carries_messages_and_their_payloads_both_ways(worker, pieces):
    heard, answer, payload = [], Envelope(work.MESSAGE, b"signed"), b"".join(pieces)
    transport = SimpleNamespace(
        send=lambda message, sent: heard.append((message, b"".join(sent))),
        receive_any=lambda sequences: heard.append(sequences) or answer,
        take_payload=lambda: payload[::-1] or None,
    )
    returned = worker.call(work.exchange, pieces, transport=transport)
    assert returned == (answer, payload[::-1] or None)
    assert heard == [(work.MESSAGE, payload), {1: 7}]


@pytest.mark.parametrize(
    ("thrown", "arrives"),
    [
        *((kind, kind) for kind in (TdmlError, StorageError, UncoveredError, DecryptionError)),
        (ChainError, TdmlError),
        (ValueError, WorkerError),
    ],
)
def test_an_error_keeps_its_class_and_its_text_and_the_worker(worker, thrown, arrives):
    before = worker.call(work.pid)
    with pytest.raises(TdmlError, match="the cause") as caught:
        worker.call(work.throw, thrown, "the cause \udcff")
    assert (caught.type, worker.call(work.pid)) == (arrives, before)


def test_what_a_function_keeps_in_a_worker_goes_before_other_work_runs(worker):
    assert [worker.call(work.calls_so_far) for _ in range(2)] == [1, 2]
    worker.call(work.pid)
    assert worker.call(work.calls_so_far) == 1


def test_a_worker_whose_card_is_spoiled_is_replaced(worker):
    before = worker.call(work.pid)
    worker.call(work.spoil)
    assert worker.call(work.pid) != before


def test_an_error_of_a_class_that_the_daemon_lacks_arrives_as_its_base(worker):
    with pytest.raises(FormatError, match="It is new") as caught:
        worker.call(work.throw_unknown)
    assert caught.type is FormatError


def test_a_worker_that_sends_a_pickle_has_no_effect_and_is_replaced(worker, tmp_path):
    before, trap = worker.call(work.pid), work.pickled_trap(tmp_path / "mark")
    with pytest.raises(WorkerDiedError, match="malformed reply"):
        worker.call(work.send_bytes, trap)
    assert not (tmp_path / "mark").exists()
    assert worker.call(work.pid) != before
    pickle.loads(trap)
    assert (tmp_path / "mark").exists()


def test_a_reply_must_be_what_the_daemon_asked_for(worker):
    with pytest.raises(WorkerDiedError, match="Expected `int`, got `str`"):
        worker.call(work.lie)
    with pytest.raises(WorkerDiedError, match="a transport that it lacks"):
        worker.call(work.send_bytes, msgpack.encode(replies.Sent(work.MESSAGE)))
    with pytest.raises(TypeError, match="needs a return annotation"):
        worker.call(work.pickled_trap, "")


def test_both_ends_keep_to_the_size_limit(worker, monkeypatch):
    with pytest.raises(WorkerError, match="may have 1,000"):
        worker.call(work.overflow)
    worker.close()
    monkeypatch.setattr(replies, "MAX_REPLY_BYTES", 1000)
    with pytest.raises(WorkerDiedError):
        worker.call(work.echo, bytes(2000))


def test_running_out_of_memory_has_a_class_of_its_own(worker):
    with pytest.raises(OutOfMemoryError, match="memory cap of 512") as caught:
        worker.call(work.hoard)
    assert is_out_of_memory(caught.value) and not is_out_of_memory(WorkerError("No such weight."))
    with pytest.raises(OutOfMemoryError):
        InlineExecutor().run(work.throw, MemoryError)


def test_work_is_blamed_only_after_the_stated_number_of_crashes(tmp_path):
    pool = ProcessPool(shared_fork_server(), SETTINGS)
    assert pool.run(work.crash, tmp_path / "unlucky", MAX_CRASHES - 1) == "done"
    with pytest.raises(WorkerDiedError) as caught:
        pool.run(work.crash, tmp_path / "guilty", 99)
    assert (caught.type, (tmp_path / "guilty").read_text()) == (WorkerDiedError, "x" * MAX_CRASHES)


def test_a_worker_that_cannot_start_is_not_taken_for_a_crash():
    stopped = ForkServer.spawn()
    stopped.close()
    dying = SimpleNamespace(start=lambda *_: shared_fork_server().start("operator:truediv", 0))
    for forks in (stopped, dying):
        with pytest.raises(WorkerStartError):
            Worker(forks, SETTINGS).call(work.pid)


def test_a_worker_leaves_numba_alone_until_its_daemon_has_compiled(worker, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setattr(compiling, "compiled", set())
    before, cap_bytes = worker.call(work.fused_backends)
    compiling.compiled.add(shared_fork_server())
    after, raised_bytes = worker.call(work.fused_backends)
    assert (before, after) == (0, 1) and raised_bytes > cap_bytes


def test_work_that_crashes_is_tried_again_without_compiled_loops(monkeypatch):
    monkeypatch.setattr(compiling, "compiled", {shared_fork_server()})
    pool = ProcessPool(shared_fork_server(), SETTINGS)
    assert pool.run(work.allows_compiled, True) is False
    assert pool.run(work.allows_compiled, False) is True
