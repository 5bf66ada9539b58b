"""Replicas that run a function in this process, and do whatever else a test tells them to."""

import asyncio
import threading
import time

import torch

from tdml.core import digest_of
from tdml.core.tensors import TensorSpec, pack, unpack
from tdml.protocol.commitment import Domain
from tdml.serving.answers import Answer
from tdml.serving.signature import Signature
from tdml.wallet import Wallet
from tdml_client.serving.backend import GraphError, Reply

DOMAIN = Domain(1, "0x" + "11" * 20)
WALLET = Wallet(bytes(range(1, 33)))
SIGNATURE = Signature(
    inputs={"ids": TensorSpec("int64", (2,)), "scale": TensorSpec("float32", ())},
    outputs={"scaled": TensorSpec("float32", (2,)), "total": TensorSpec("int64", ())},
    batch_rows=8,
)


def model(ids, scale):
    if (ids < 0).any():
        raise GraphError("index out of range")
    return {"scaled": ids * scale[:, None], "total": ids.sum(1)}


def inputs(first, rows=1):
    """Rows that no other `first` gives."""
    ids = torch.stack([torch.full((rows,), first), torch.arange(rows)], 1)
    return {"ids": ids, "scale": torch.full((rows,), 0.5)}


class FakeReplica:
    def __init__(self, name="a", *, function=model, signature=SIGNATURE, held=False, stages=1):
        self.name, self.stages, self.function, self.signature = name, stages, function, signature
        self.batches, self.error, self.seconds = [], None, 0.0
        self.released = threading.Event()
        if not held:
            self.released.set()

    @property
    def sizes(self):
        return [batch.rows for batch in self.batches]

    async def infer(self, batch):
        self.batches.append(batch)
        number = len(self.batches)
        while not self.released.is_set():
            await asyncio.sleep(0.001)
        await asyncio.sleep(self.seconds)
        if self.error:
            raise self.error
        outputs = self.function(**unpack(batch.payload, self.signature.inputs_for(batch.rows)))
        digests = digest_of(b""), digest_of(batch.payload), digest_of(pack(outputs))
        answer = Answer(1, number, batch.rows, (0,), 0, *digests)
        return Reply(outputs, (answer.sign(DOMAIN, WALLET),))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
