from msgspec.structs import replace

from tdml.chain.ledger import Ledger
from tdml.protocol.state import JobStatus, PipelineState, Stamp
from tdml_node.runtime.downtime import downtime_risks
from tests.scheduling.postings import POOL, by_address, job_for, validator


def test_a_validator_is_warned_until_its_jobs_are_settled_and_it_has_left_the_panels():
    node, ledger = validator(0), Ledger()
    job = job_for(None, [PipelineState(0)], [])
    job = replace(job, terms=replace(job.terms, panel_pool=POOL), bonded=frozenset([node.address]))
    ledger.nodes, ledger.jobs = by_address(node), {job.id: replace(job, status=JobStatus.ENDED)}
    unsettled, drawn = downtime_risks(ledger, node.address)
    assert f"not settled: {job.id}." in unsettled and "--no-panels" in drawn
    ledger.nodes = by_address(replace(node, pools=()))
    ledger.jobs = {job.id: replace(job, status=JobStatus.SETTLED, settled=Stamp(1, 1, ""))}
    assert not list(downtime_risks(ledger, node.address))
