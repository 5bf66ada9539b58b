"""A node's known-answer tests at start-up, and when it compiles."""

import threading
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from msgspec import structs

from tdml.arithmetic.portable import kernel
from tdml.arithmetic.portable.examples import noise
from tdml.proof.executor import WorkerStartError
from tdml.protocol.state import PipelineState
from tdml.protocol.terms import Role
from tdml_node.runtime import portability
from tdml_node.runtime.portability import Portability
from tdml_node.settings import NodeSettings
from tests.scheduling.postings import job_for
from tests.scheduling.test_admission import NOTICE

NATIVE, PORTABLE = (
    job_for(structs.replace(NOTICE, arithmetic=name), [PipelineState(0)], [])
    for name in (None, "portable")
)
SETTINGS = NodeSettings(
    role=Role.SERVER, home=Path(), rpc_url="", contract="", password="", memory_bytes=2**30
)


@pytest.fixture
def compilations(monkeypatch):
    """Those that are begun. None ends."""
    begun, never = threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(portability, "compile_backends", lambda *_: (begun.release(), never.wait()))
    yield begun
    never.set()


def test_a_machine_that_gets_an_answer_wrong_says_why_and_keeps_its_native_jobs(
    monkeypatch, caplog
):
    wrong = kernel.Kernel(torch.neg, lambda: [(noise(3),)], "another machine's")
    monkeypatch.setattr(kernel, "KERNELS", [wrong])
    failed = Portability(None, SETTINGS)
    assert "It takes no portable job" in caplog.text and "kernel neg" in caplog.text
    assert "known-answer tests" in failed.why_unable(PORTABLE)
    assert failed.why_unable(NATIVE) is None


def test_one_worker_that_fails_to_start_does_not_end_a_nodes_portable_jobs(monkeypatch):
    call = Mock(side_effect=[WorkerStartError("The card is busy."), None])
    monkeypatch.setattr(portability.Worker, "call", call)
    assert Portability(None, replace(SETTINGS, role=Role.TRAINER)).failure is None
    assert call.call_count == 2


def test_only_a_portable_job_starts_the_compiler_and_nothing_waits_for_it(compilations):
    passed = Portability(None, SETTINGS)
    assert passed.why_unable(PORTABLE) is None
    threads = threading.active_count()
    passed.prepare_for(NATIVE)
    assert threading.active_count() <= threads and not compilations.acquire(blocking=False)
    passed.prepare_for(PORTABLE)
    passed.prepare_for(PORTABLE)
    assert compilations.acquire(timeout=60)
    assert not compilations.acquire(timeout=0.05)
