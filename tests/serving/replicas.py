"""A small served model, and replicas that answer for it in this process."""

from dataclasses import replace
from functools import cache

import torch
from msgspec import structs
from torch import nn

from benchmarks.byzantine.arena import wallet_of
from tdml.core import digest_of, digest_record
from tdml.core.blobs import MemoryBlobs
from tdml.core.tensors import pack, unpack
from tdml.graph.planning.plan import Machine
from tdml.modes.placement import plan_for
from tdml.proof.executor import InlineExecutor
from tdml.proof.profile import PORTABLE_PROFILE
from tdml.proof.trace import Numerics
from tdml.protocol.commitment import Domain
from tdml.protocol.metadata import ServiceNotice
from tdml.services.serving import Sample
from tdml.serving import replay
from tdml.serving.answers import Answer, Request
from tdml.serving.evidence import Claim
from tdml.serving.inference import GraphError, ServedStage, serving_probe, stage_tensors
from tdml_client.serving import preparation
from tdml_client.serving.served_model import ServedModel
from tdml_client.serving.settings import ServiceSettings

JOB, BATCH_ROWS, WORDS = 1, 4, 20
DOMAIN = Domain(1337, wallet_of("contract").address)
OWNER = wallet_of("client")


class Tagger(nn.Module):
    """Its last layer reads a column that no earlier one does."""

    def __init__(self, noisy=False):
        super().__init__()
        self.noisy, self.words = noisy, nn.Embedding(WORDS, 16)
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh())
        self.head = nn.Linear(16, 3)

    def forward(self, ids, mask):
        scores = self.head(self.layers(self.words(ids)))
        return ((scores + torch.rand_like(scores) if self.noisy else scores) * mask).sum(1)


def columns(rows=3, seed=0, **changes):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(WORDS, (rows, 5), generator=generator)
    return {"ids": ids, "mask": torch.rand(rows, 5, 1, generator=generator)} | changes


def unknown_word(rows=3):
    return columns(rows, ids=torch.full((rows, 5), WORDS))


def packed(tensors):
    return b"".join(pack(tensors))


def nudged(output):
    """A lie by the least that there is: one bit of one value."""
    tensors = {name: each.clone() for name, each in unpack(output).items()}
    tensors[max(tensors)].view(-1)[:1].view(torch.uint8)[0] ^= 1
    return packed(tensors)


def failure(_output):
    return None


class Served:
    def __init__(self, arithmetic="native", noisy=False):
        torch.manual_seed(0)
        self.module, self.blobs = Tagger(noisy).eval(), MemoryBlobs()
        given = {"batch_size": BATCH_ROWS, "arithmetic": arithmetic, "stages": 2}
        given |= {"audit_rate": 0.1, "duration": 60}
        model = ServedModel.of_module(self.module, columns())
        settings = ServiceSettings.of(self.module, 1, given)
        written = preparation._write(model, settings, lambda _: self.blobs)
        service = ServiceNotice(window_seconds=60, rows_per_window=60, replicas=1)
        self.prepared = replace(written, notice=structs.replace(written.notice, service=service))
        self.spec, self.executor = self.prepared.spec, InlineExecutor()
        digests = digest_record(self.spec), self.prepared.model_digest
        self.stored = replay.ServedModel(digests[0], self.blobs, digests[1], self.blobs)

    def cuts(self, stages):
        plan = plan_for(self.spec, stages, [Machine(2**60, 1)] * stages)
        return tuple(stage.stop for stage in plan.stages)

    def stages(self, count):
        cuts, spec, stored = self.cuts(count), self.spec, self.stored
        return [
            ServedStage(spec, cuts, n, stage_tensors(spec, cuts, n, stored.model, stored.models))
            for n in range(count)
        ]

    def replayer(self, executor=None):
        return replay.Replayer(executor or self.executor, self.spec, self.stored)


@cache
def served(arithmetic="native", noisy=False):
    return Served(arithmetic, noisy)


class Pipeline:
    """A replica of two stages."""

    def __init__(self, model, name="trainer", index=0):
        self.index, self.cuts, self.stages = index, model.cuts(2), model.stages(2)
        self.wallets = [wallet_of(f"{name}-{stage}") for stage in range(2)]
        self.trainers = tuple(each.address for each in self.wallets)
        spec, executor = model.spec, model.executor
        probes = (serving_probe(spec, self.cuts, stage) for stage in range(2))
        digests = (executor.probe_digest(spec, probe, executor.profile) for probe in probes)
        profile = PORTABLE_PROFILE if spec.arithmetic.portable else executor.profile
        self.numerics = [Numerics(profile, digest) for digest in digests]

    def answer(self, batch, number=7, lies=(), job=JOB):
        """The sample, and its payload. `lies` gives, by stage, what becomes of its output."""
        rows, answers = len(batch["ids"]), []
        given = payload = packed(batch)
        request = Request(job, self.index, number, rows, digest_of(payload), 0)
        for stage, runner in enumerate(self.stages):
            try:
                output = runner.run(number, rows, given)
            except GraphError:
                output = None
            output = dict(lies).get(stage, lambda true: true)(output)
            place = job, number, rows, self.cuts, stage, digest_record(self.numerics[stage])
            answer = Answer(*place, digest_of(given), output and digest_of(output))
            answers.append(answer.sign(DOMAIN, self.wallets[stage]))
            if (given := output) is None:
                break
        return Sample(request.sign(DOMAIN, OWNER), tuple(answers)), payload

    def claims(self, sample):
        return [Claim(*each) for each in zip(sample.answers, self.numerics, strict=False)]
