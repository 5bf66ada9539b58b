"""Play the stored jobs of an execution version through the round code and the judge.

    python -m tests.saved.golden tests/saved/execution-1 [CASE ...]

It prints what `results.json` in that folder must hold. Every input is stored, so neither the
exporter nor the client has a say. Follow renames here, but never change what is computed.
"""

import hashlib
import json
import os
import sys
import tarfile
import traceback
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from msgspec import structs

from tdml.core import decode, digest_of, digest_record
from tdml.core.blobs import MemoryBlobs
from tdml.judging.context import RoundContext, Stores
from tdml.judging.judge import Judge
from tdml.judging.sources import ClosedRound, History
from tdml.modes import mode_of, work_for
from tdml.proof.executor import InlineExecutor
from tdml.proof.pipeline import record_pipeline
from tdml.proof.probe import run_probe
from tdml.proof.profile import PORTABLE_PROFILE, Profile
from tdml.proof.trace import Envelope, Message, Numerics
from tdml.protocol.commitment import Domain, hash_secret
from tdml.protocol.continuity import previous_updates
from tdml.protocol.metadata import Notice, cuts_of
from tdml.protocol.state import AttemptState, Outcome, PipelineState, Stamp
from tdml.serving.inference import ServedStage, serving_probe, stage_tensors
from tdml.training.data import Shard
from tdml.training.spec import JobSpec
from tdml.wallet import Wallet

INPUTS, RESULTS, INDEX = "inputs.tar.xz", "results.json", "cases.json"
TORCH = "2.13.0"
PORTABLE = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
    "OPENBLAS_CORETYPE": "Nehalem",
    # NumPy 2.4 renamed its features, and each release passes over the names that it does not know.
    "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX F16C FMA3 AVX2 AVX512F AVX512CD AVX512_KNL "
    "AVX512_KNM AVX512_SKX AVX512_CLX AVX512_CNL AVX512_ICL AVX512_SPR",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-FMA4,-AVX2,-AVX",  # libm picks its kernels too
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TDML_BACKENDS": "",  # portable arithmetic by its definition, with nothing to compile
}
"""Arithmetic that any x86-64 host can imitate. It must be set before the process starts."""

_DOMAIN = Domain(1, "0x" + "11" * 20)
_STAMP = Stamp(0, 0, "")
_ANY_PAYLOAD = "1" * 64
_KERNELS = torch.library.Library("aten", "IMPL")


def become_portable():
    """Start this program again under `PORTABLE`, unless it already is, and pin the square root.

    MKL's is not correctly rounded even in its compatible mode, and its last bit depends on the
    processor. No setting avoids that, so IEEE 754's takes its place.
    """
    if not PORTABLE.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | PORTABLE)
    with warnings.catch_warnings(action="ignore"):  # torch warns of any kernel that is replaced
        _KERNELS.impl("sqrt", _sqrt, "CPU")
        _KERNELS.impl("sqrt_", lambda tensor: tensor.copy_(_sqrt(tensor)), "CPU")


def _sqrt(tensor):
    root = torch.empty_like(tensor)
    with np.errstate(invalid="ignore"):
        np.sqrt(tensor.detach().numpy(), out=root.numpy())
    return root


def read_inputs(folder):
    """The cases by name, and the blobs that they refer to."""
    with tarfile.open(folder / INPUTS) as archive:
        files = {entry.name: archive.extractfile(entry).read() for entry in archive}
    return json.loads(files.pop(INDEX)), list(files.values())


class _Witnesses:
    """The judge shares the seats' store, so there is nothing to fetch."""

    def __init__(self):
        self.closed = []

    def request(self, seat, digests):
        return True

    challenge = request

    def retain(self, digests):
        pass

    def has_time(self):
        return True

    def earlier_round(self, number):
        return self.closed[number - 1] if number > 0 else None

    def history(self):
        if not self.closed:
            return History()
        standing, last = tuple(each.context.attempt for each in self.closed), self.closed[-1].report
        return History(standing, last, can_roll_back=True, median_norm=last.median_norm)

    def close(self, context, secret, deliveries, report):
        verdicts = {each.address: each.verdict for each in report.findings}
        reasons = {each.address: each.reason for each in report.findings}
        digest, loss = digest_record(report), report.score and report.score.loss
        outcome = Outcome(
            secret, report.model, digest, report.advanced, loss, verdicts, reasons, _STAMP
        )
        attempt = structs.replace(context.attempt, outcome=outcome)
        self.closed.append(ClosedRound(replace(context, attempt=attempt), deliveries, report))


class Play:
    """One stored case. The order in which its seats hear messages is noted if it is not given."""

    def __init__(self, stored, blobs):
        self._stored, self._store = stored, MemoryBlobs()
        for blob in blobs:
            self._store.put(blob)
        self._spec = decode(self._store.get(stored["spec"]), JobSpec)
        self._notice = decode(stored["notice"].encode(), Notice)
        self._wallets, self._probes, self._witnesses = {}, {}, _Witnesses()
        self._pipelines = tuple(self._staff(*each) for each in enumerate(stored["pipelines"]))
        self._executor = InlineExecutor()
        # A trace's root covers the profile, which would otherwise name this machine's build.
        self._executor.profile = decode(stored["profile"].encode(), Profile)

    def results(self):
        """Every field of every round, under a name that says where it is from."""
        model, results = self._stored["model"], {}
        if mode_of(self._spec).serves:
            return dict(self._answers(model))
        for number in range(1, self._spec.recipe.rounds + 1):
            fields = self._round(number, model)
            results |= {f"round {number}: {name}": value for name, value in fields.items()}
            model = fields["next model"]
        return results

    def _staff(self, index, stored):
        addresses = []
        for seat in range(1 + stored["trainers"]):
            wallet = Wallet(_secret("seat", index, seat))
            self._wallets[wallet.address] = wallet
            addresses.append(wallet.address)
        return PipelineState(
            index,
            server=addresses[0],
            trainers=tuple(addresses[1:]),
            shares_bps=(1,) * stored["trainers"],
            plan=stored["plan"].encode(),
        )

    def _answers(self, model):
        """A service has no rounds to judge. Its stages pass each request on."""
        spec, cuts, stages = self._spec, cuts_of(self._pipelines[0]), []
        for stage in range(len(cuts)):
            yield f"stage {stage}: probe", self._numerics(serving_probe(spec, cuts, stage)).probe
            tensors = stage_tensors(spec, cuts, stage, model, self._store)
            stages.append(ServedStage(spec, cuts, stage, tensors))
        for number, (rows, request) in enumerate(self._stored["requests"]):
            packed = self._store.get(request)
            for stage, served in enumerate(stages):
                packed = self._executor.run(served.run, number, rows, packed)
                yield f"request {number}: stage {stage}: output", digest_of(packed)

    def _round(self, number, model):
        secret, store = _secret("validator", number), self._store
        attempt = AttemptState(number, 1, self._pipelines, model, hash_secret(secret), 0, 0, _STAMP)
        if before := self._witnesses.earlier_round(number - 1):
            carried = previous_updates(before.context.attempt, self._pipelines)
            attempt = structs.replace(attempt, previous_updates=carried)
        shards = dict.fromkeys(range(len(self._spec.shards)), store)
        stores = Stores(store, store, shards, store, carried=store)
        context = RoundContext(_DOMAIN, 1, self._notice, self._spec, attempt, stores)
        deliveries = {}
        for pipeline in self._pipelines:
            if pipeline.trainers[0] not in deliveries:  # in gradient mode, all are one crew
                deliveries |= self._work(context, pipeline.index)
        commitments = {
            seat.address: context.commitment(seat, deliveries[seat.address]).sign(
                _DOMAIN, self._wallets[seat.address]
            )
            for seat in context.workers
        }
        servers = frozenset(pipeline.server for pipeline in self._pipelines)
        sealed = structs.replace(attempt, commitments=commitments, delivered=servers, sealed=_STAMP)
        context = replace(context, attempt=sealed)
        with closing(Judge(context, secret, self._executor)) as judge:
            report = judge.decide(sealed, deliveries, self._witnesses, {})
        self._witnesses.close(context, secret, deliveries, report)
        fields = {}
        for seat in context.workers:
            delivery, finding = deliveries[seat.address], report.finding(seat.address)
            own = {
                "probe": delivery.numerics.probe,
                "leaves": delivery.leaf_digests,
                "gradient hash": delivery.gradient_hash,
                "root": delivery.root,
                "audit": f"drew {list(finding.sampled)}, replayed {list(finding.audit.replayed)}, "
                f"reason {int(finding.reason)}",
            }
            fields |= {f"{_name(context, seat)}: {key}": value for key, value in own.items()}
        return fields | {
            "advanced": report.advanced,
            "aggregated": str(list(report.aggregated)),
            "loss": report.score and report.score.loss,
            "next model": report.model,
            "report": digest_record(report),
        }

    def _work(self, context, pipeline):
        seats, scope = context.peers(context.group(pipeline)[0]), context.scope(pipeline)
        numerics = [self._numerics(context.probe(seat)) for seat in seats.values()]
        works = [work_for(self._task(context, seat), "cpu") for seat in seats.values()]
        arrivals, key = self._stored["arrivals"], f"round {context.attempt.round}"
        scripts = [_script(*each) for each in enumerate(arrivals[key])] if key in arrivals else None

        def seal(message):
            return Envelope.sign(message, scope, self._wallets[seats[message.sender].address])

        deliveries = record_pipeline(works, numerics, seal, scripts)
        if context.mode.elastic and scripts is None:
            arrivals[key] = [[e.message.sender for e in each.received] for each in deliveries]
        return {seat.address: each for seat, each in zip(seats.values(), deliveries, strict=True)}

    def _task(self, context, seat):
        task = context.task(seat)
        if rows := self._stored["pipelines"][seat.pipeline].get("own rows"):
            return replace(task, own_rows=decode(rows.encode(), Shard), data=self._store)
        return task

    def _numerics(self, probe):
        if probe not in self._probes:
            self._probes[probe] = self._executor.run(run_probe, self._spec, probe, "cpu")
        profile = PORTABLE_PROFILE if self._spec.arithmetic.portable else self._executor.profile
        return Numerics(profile, self._probes[probe])


def _secret(*name):
    return hashlib.sha256(repr(name).encode()).digest()


def _name(context, seat):
    return f"pipeline {seat.pipeline} place {context.rank(seat)}"


def _script(receiver, senders):
    """Only the order counts: each payload is whatever its sender now computes."""
    return [
        Envelope(Message(sender, receiver, senders[:at].count(sender), _ANY_PAYLOAD), b"")
        for at, sender in enumerate(senders)
    ]


def main(folder, *names):
    cases, blobs = read_inputs(Path(folder))
    results = {}
    for name in names or cases:
        try:
            results[name] = Play(cases[name], blobs).results()
        except Exception:  # one broken case must not hide the others
            results[name] = {"error": traceback.format_exc()}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    become_portable()
    main(*sys.argv[1:])
