"""Running a replica's answers again, one stage at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tdml.core import Blobs, Bytes, Digest, Record, TdmlError, decode, digest_of
from tdml.core.tensors import packed_bytes
from tdml.proof.executor import Executor, is_out_of_memory
from tdml.proof.kept import kept_by
from tdml.serving.answers import Answer
from tdml.serving.evidence import Claim
from tdml.serving.inference import GraphError, ServedStage, serving_probe, stage_tensors
from tdml.training.spec import JobSpec

_KEPT_BYTES = 2**30
"""A worker keeps the weights of other stages loaded as long as they take no more than this."""


class InconclusiveError(TdmlError):
    """This machine cannot be relied on to give the seat's bits."""


@dataclass(frozen=True)
class ServedModel:
    """Where a worker finds a service. Sending it the spec would cost more than a replay."""

    spec: Digest
    specs: Blobs
    model: Digest
    """The one in the job's terms. A later one would be the validator's choice."""
    models: Blobs


class Replayed(Record, frozen=True):
    output: Digest | None
    """None if the graph failed."""
    passed_on: bytes = b""
    """The next stage's input."""


class WrongAnswer(NamedTuple):
    claim: Claim
    input: bytes


class Replayer:
    """Every `TdmlError` from it is this machine's or the input's, and convicts nobody."""

    def __init__(self, executor: Executor, spec: JobSpec, model: ServedModel) -> None:
        self._executor, self._spec, self._model = executor, spec, model

    def first_wrong(self, claims: Sequence[Claim], packed: Bytes) -> WrongAnswer | None:
        """`claims` are of consecutive stages, and `packed` is the input of the first.

        Those after a wrong one were fed what cannot be rebuilt, and are not judged.
        """
        given = bytes(packed)
        for claim in claims:
            answer = claim.signed.answer
            if digest_of(given) != answer.input:
                raise InconclusiveError(f"Stage {answer.stage} answered another input.")
            probe = serving_probe(self._spec, answer.cuts, answer.stage)
            if obstacle := self._executor.why_not_replayable(self._spec, probe, claim.numerics):
                raise InconclusiveError(f"The seat cannot be replayed here: {obstacle}.")
            replayed = self._run(claim, given, afresh=False)
            if replayed.output != answer.output:
                if self._run(claim, given, afresh=True).output != replayed.output:
                    raise InconclusiveError("Two replays of one batch differ from each other.")
                return WrongAnswer(claim, given)
            given = replayed.passed_on
        return None

    def input_bytes(self, answer: Answer) -> int:
        """By the graph itself, since the sizes that a spec lists are only its client's word."""
        return self._executor.run(_input_bytes, self._spec, answer)

    def _run(self, claim: Claim, given: bytes, *, afresh: bool) -> Replayed:
        executor = self._executor
        profile = executor.profile_for(self._spec, claim.numerics)
        work = self._model, claim.signed.answer, given, executor.device_for(profile), afresh
        return executor.run(replay_stage, *work, profile=profile)


class _Loaded(NamedTuple):
    stage: ServedStage
    size_bytes: int


def replay_stage(
    model: ServedModel, answer: Answer, packed: bytes, device: str, afresh: bool
) -> Replayed:
    """For a worker, which keeps the stage loaded. `afresh` reads and checks its weights again."""
    kept = kept_by(replay_stage)
    if afresh:
        kept.clear()
    if kept:
        try:
            return _replay(model, answer, packed, device, kept)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        kept.clear()
    return _replay(model, answer, packed, device, kept)


def _replay(
    model: ServedModel, answer: Answer, packed: bytes, device: str, kept: dict[object, _Loaded]
) -> Replayed:
    key = model.spec, model.model, answer.cuts, answer.stage, device
    if (loaded := kept.pop(key, None)) is None:
        while sum(each.size_bytes for each in kept.values()) > _KEPT_BYTES:
            del kept[next(iter(kept))]
        loaded = _load(model, answer, device)
    kept[key] = loaded  # last, as the most recently used
    try:
        output = loaded.stage.run(answer.number, answer.rows, packed)
    except GraphError:
        return Replayed(None)
    return Replayed(digest_of(output), output if answer.stage < len(answer.cuts) - 1 else b"")


def _load(model: ServedModel, answer: Answer, device: str) -> _Loaded:
    spec, place = decode(model.specs.get(model.spec), JobSpec), (answer.cuts, answer.stage)
    tensors = stage_tensors(spec, *place, model.model, model.models)
    size_bytes = sum(spec.parts[number].size_bytes for number in spec.held_parts(*place))
    return _Loaded(ServedStage(spec, *place, tensors, device), size_bytes)


def _input_bytes(spec: JobSpec, answer: Answer) -> int:
    return packed_bytes(ServedStage(spec, answer.cuts, answer.stage, ()).inputs(answer.rows))
