"""A validator's duties on the panels of other validators' jobs."""

import contextlib
import logging
from collections.abc import Iterator
from functools import partial

from tdml.chain.v2.calls import hash_ballot
from tdml.core import StorageError
from tdml.core.text import printable
from tdml.judging.hearing import Opinion
from tdml.proof.executor import Executor
from tdml.protocol.metadata import service_of
from tdml.protocol.state import AppealState, JobState
from tdml.protocol.terms import Ruling
from tdml_node.runtime.node import Duty, Node
from tdml_node.runtime.node_terms import NodeTerms
from tdml_node.validator.demanded_models import DemandedModels, heard_demand
from tdml_node.validator.hearing import Hearing
from tdml_node.validator.open_vote import hear_appeal
from tdml_node.validator.panel_access import appeals_before
from tdml_node.validator.serving.hearing import ServiceHearing

_BYSTANDER_SECONDS = 8
"""How long it leaves a draw or a count to the parties, so that few pay gas for the same call."""
_VOTING_SHARE = 0.2
"""The end of a hearing, which is kept in hand to get the vote onto the chain."""

_log = logging.getLogger(__name__)


class PanelMember:
    """It stores no vote. The salt follows from the node's key, and the vote from its hash."""

    def __init__(self, node: Node, executor: Executor, demanded_models: DemandedModels) -> None:
        self._node, self._executor, self._demanded = node, executor, demanded_models
        self._opinions: dict[tuple[int, int], Opinion] = {}
        """Those not yet on the chain, so that a failed call does not repeat a replay."""

    def duties(self, job: JobState) -> Iterator[Duty]:
        node, now = self._node, self._node.watch.now()
        for appeal in appeals_before(job, node.address):
            if node.address in appeal.votes or now >= appeal.deadline:
                continue
            if job.contracts_version == 1:
                if not node.host.portability.why_unable(job):
                    hear = partial(hear_appeal, node, self._executor, job, appeal)
                    yield f"hear appeal {appeal.id}", hear
            elif appeal.ballot_deadline is None:
                continue
            elif node.address not in appeal.ballots:
                if now < appeal.ballot_deadline:
                    yield f"hear appeal {appeal.id}", partial(self._commit, job, appeal)
            elif len(appeal.ballots) == len(appeal.panel) or now > appeal.ballot_deadline + 1:
                yield f"reveal the vote on appeal {appeal.id}", partial(self._reveal, job, appeal)
        for appeal in job.open_appeals:
            overdue = now > appeal.deadline + _BYSTANDER_SECONDS + node.watch.transaction_seconds
            if overdue and self._gains_by_resolving(job, appeal):
                resolve = partial(node.send, node.contracts.resolve, job.id, appeal.id)
                yield f"resolve appeal {appeal.id}", resolve

    def keeps(self, job: JobState) -> bool:
        """A model that it fetched for a client is kept as long as one of its own jobs would be."""
        node = self._node
        if job.settled is None or not heard_demand(job, node.address):
            return False
        return node.watch.now() < job.settled.timestamp + node.settings.retention_seconds

    def forget(self, job: int) -> None:
        self._node.store.delete_prefix(f"hearings/{job}")
        self._demanded.store(job).delete_prefix()
        for appeal in self._node.job(job).appeals:
            self._opinions.pop((job, appeal.id), None)

    def form_opinion(self, job: JobState, appeal: AppealState) -> Opinion:
        node = self._node
        kind = ServiceHearing if service_of(job) else Hearing
        if plain := kind.opinion_from_chain(job, appeal, node.contracts.domain):
            return plain
        if job.terms.panel_pool is None and (unpaid := NodeTerms.of(node).why_panel_unpaid(job)):
            return Opinion(Ruling.DISMISSED, unpaid)
        if appeal.round:  # a demand for the model computes nothing
            if unable := node.host.portability.why_unable(job):
                return Opinion(Ruling.DISMISSED, unable)
            node.host.portability.prepare_for(job)
        until = (appeal.ballot_deadline or 0) - _VOTING_SHARE * job.terms.hearing_timeout
        scratch = node.store.under(f"hearings/{job.id}/{appeal.id}")
        store = scratch if appeal.round else self._demanded.store(job.id)
        hearing = kind(node, self._executor, job, appeal, store)
        opinion = hearing.hold(until)
        if hearing.model_vaults:
            self._demanded.keep(job, hearing.model_vaults)
        with contextlib.suppress(StorageError):  # what is left goes at settlement
            scratch.delete_prefix()
        return opinion

    def _commit(self, job: JobState, appeal: AppealState) -> None:
        node, key = self._node, (job.id, appeal.id)
        if (opinion := self._opinions.get(key)) is None:
            _log.info("Job %d: hearing appeal %d.", *key)
            opinion = self._opinions[key] = self.form_opinion(job, appeal)
        node.send(node.contracts.commit_vote, *key, opinion.ruling, self._salt(job, appeal))

    def _reveal(self, job: JobState, appeal: AppealState) -> None:
        node, salt, key = self._node, self._salt(job, appeal), (job.id, appeal.id)
        ballot = appeal.ballots[node.address]
        ruling = next(each for each in Ruling if hash_ballot(node.address, each, salt) == ballot)
        node.send(node.contracts.reveal_vote, *key, ruling, salt)
        opinion = self._opinions.pop(key, None)
        grounds = printable(opinion.grounds) if opinion else "as it found before a restart"
        _log.info("Job %d: voted %s on appeal %d: %s.", job.id, ruling, appeal.id, grounds)

    def _salt(self, job: JobState, appeal: AppealState) -> bytes:
        """It names the panel, or a vote that was revealed would give away that at a second draw."""
        node, panel = self._node, ",".join(appeal.panel)
        return node.identity.storage_key(f"ballot/{node.deployment}/{job.id}/{appeal.id}/{panel}")

    def _gains_by_resolving(self, job: JobState, appeal: AppealState) -> bool:
        """A draw that nobody makes within 256 blocks would be made afresh, with other luck."""
        node = self._node
        if job.contracts_version == 1:
            return False
        if appeal.ballot_deadline is not None:
            return node.address in appeal.panel
        own = node.watch.ledger.nodes.get(node.address)
        return own is not None and job.terms.panel_pool in own.pools
