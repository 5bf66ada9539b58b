"""Hearing a trainer's appeal against its conviction in a service."""

from functools import partial

from tdml.core import Digest, decode
from tdml.judging.hearing import Opinion
from tdml.judging.service_hearing import opinion_on_answer, service_opinion_from_chain
from tdml.protocol.commitment import Domain
from tdml.protocol.state import AppealState, AttemptState, JobState
from tdml.protocol.terms import Ruling
from tdml.services.job_vaults import MODELS, REPORTS, SPEC
from tdml.serving.evidence import WindowReport
from tdml.serving.replay import Replayer, ServedModel
from tdml.training.spec import MAX_SPEC_BYTES, JobSpec
from tdml_node.validator.hearing import Hearing


class ServiceHearing(Hearing):
    """A member sees one stage's weights, and that stage's input for one batch."""

    @staticmethod
    def opinion_from_chain(job: JobState, appeal: AppealState, domain: Domain) -> Opinion | None:
        return service_opinion_from_chain(job, appeal)

    def _weigh_evidence(self, spec: JobSpec, attempt: AttemptState, digest: Digest) -> Opinion:
        job, remote, seat = self._job, self._remote, self._appeal.appellant
        report = self._fetch(lambda: decode(self._read(digest, MAX_SPEC_BYTES), WindowReport))
        if (claim := report.wrong_answers.get(seat)) is None:
            return Opinion(Ruling.RESTORED, "the conviction has no answer to show")
        if flaw := claim.flaw(seat, job.id, spec, self._node.contracts.domain):
            return Opinion(Ruling.RESTORED, flaw)
        answer, terms = claim.signed.answer, job.terms
        held = spec.held_parts(answer.cuts, answer.stage)
        self._fetch(lambda: remote.fetch_model(terms.model, lambda s: [s.parts[n] for n in held]))
        model = ServedModel(terms.spec, remote.vaults[SPEC], terms.model, remote.vaults[MODELS])
        replayer = Replayer(self._executor, spec, model)
        packed = self._fetch(partial(self._read, answer.input, replayer.input_bytes(answer)))
        return opinion_on_answer(replayer, claim, packed)

    def _read(self, digest: Digest, limit_bytes: int) -> bytearray:
        self._remote.fetch(REPORTS, [digest], limit_bytes)
        return self._remote.vaults[REPORTS].get(digest)
