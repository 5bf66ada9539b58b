"""A validator's store with a service in it, and a chain that holds one open window."""

from types import SimpleNamespace

from msgspec import structs

from benchmarks.byzantine.arena import STAMP, wallet_of
from tdml.core import encode
from tdml.crypto.keys import Identity
from tdml.judging.report import Enrolment
from tdml.protocol.metadata import StagePlan
from tdml.protocol.state import AttemptState, JobStatus, Outcome, PipelineState
from tdml.services.job_vaults import MODELS, SPEC, JobVaults
from tdml.services.messages import JobOffer
from tdml.serving.windows import commitment_to
from tdml.storage.folder import FolderStore
from tdml.training.parts import Snapshot
from tdml_node.validator.job_store import Enrolled, JobStore
from tdml_node.validator.serving.audits import ServiceAudits
from tests.scheduling.postings import job_for, terms_for
from tests.serving.replicas import DOMAIN, JOB, OWNER, Pipeline, columns, served

VALIDATOR = Identity(wallet_of("validator"))


class AuditedService:
    def __init__(self, folder):
        self.model, self.store = served(), FolderStore(folder, synced=False)
        self.replicas = [Pipeline(self.model, f"replica-{n}", n) for n in range(2)]
        self.job = self._job_with_open_window()
        self._upload()
        self.restart()
        for replica in self.replicas:
            for stage in range(2):
                self.enrol(replica, stage)

    def restart(self, executor=None):
        job_store = JobStore(self.store, VALIDATOR, 2**30)
        self.held, watch = job_store.job(self.job), SimpleNamespace(notify=list)
        contracts = SimpleNamespace(domain=DOMAIN)
        node = SimpleNamespace(job=lambda _: self.job, watch=watch, contracts=contracts)
        service = SimpleNamespace(node=node, job_store=job_store)
        self.audits = ServiceAudits(service, JOB, executor or self.model.executor)

    def enrol(self, replica, stage):
        signed = Enrolment.sign(replica.numerics[stage], DOMAIN, JOB, replica.wallets[stage])
        self.held.enrol(replica.trainers[stage], Enrolled(replica.cuts, stage, signed))

    def submit(self, batch=None, replica=0, **answer):
        sample, payload = self.replicas[replica].answer(batch or columns(), **answer)
        self.audits.submit(sample, [payload])

    def close(self, report, verdicts, model=None):
        """The job, were its window closed so."""
        model = model or self.job.model
        outcome = Outcome(b"", model, report, True, None, verdicts, {}, STAMP)
        closed = structs.replace(self.job.current, outcome=outcome)
        return structs.replace(self.job, current=None, history=(closed,), rounds_done=1)

    def _job_with_open_window(self):
        prepared, stored = self.model.prepared, self.model.stored
        pipelines = tuple(
            PipelineState(
                each.index,
                wallet_of(f"server-{each.index}").address,
                trainers=each.trainers,
                plan=encode(StagePlan(each.cuts)),
            )
            for each in self.replicas
        )
        named = {"spec": stored.spec, "model": stored.model, "pipelines": prepared.pipelines}
        terms = terms_for(contracts_version=2, rounds=prepared.spec.recipe.rounds, **named)
        terms = structs.replace(terms, servers_commit=True)
        fields = {"terms": terms, "model": stored.model, "status": JobStatus.JUDGING}
        job = job_for(prepared.notice, pipelines, [], contracts_version=2, **fields)
        signed = {s.address: commitment_to(job, s, 1, 1).sign(DOMAIN, OWNER) for s in job.seats}
        window = AttemptState(1, 1, pipelines, stored.model, "", 0, 0, STAMP, signed)
        return structs.replace(job, current=window)

    def _upload(self):
        stored, job_store = self.model.stored, JobStore(self.store, VALIDATOR, 2**30)
        keys = JobVaults.create(self.store, 0).encrypt(VALIDATOR.sealing_key, stored.spec)
        job_store.receive(OWNER.address, JobOffer(stored.spec, keys, 2**20))
        vaults = job_store.offered(OWNER.address, stored.spec).vaults
        vaults[SPEC].put(stored.specs.get(stored.spec))
        for digest in (stored.model, *Snapshot.read(stored.model, stored.models).parts):
            vaults[MODELS].put(stored.models.get(digest))
