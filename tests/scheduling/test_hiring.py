import pytest

from benchmarks.byzantine.arena import wallet_of
from tdml.protocol.state import PipelineState
from tdml.protocol.terms import BPS
from tdml.scheduling.hiring import match, why_ineligible
from tests.judging.arenas import arena, three_stages
from tests.scheduling.postings import ETHER, job_for, terms_for, trainer

ANN = trainer("ann")


def served(index, *trainers):
    return PipelineState(index, wallet_of("server", index).address, trainers=trainers)


def matched(where, pipelines, applicants, others=(), **changes):
    job = job_for(where.notice, pipelines, applicants, **changes)
    nodes = {node.address: node for node in (*others, *applicants)}
    return match(job, nodes, where.spec, where.notice)


def test_pipelines_choose_in_order_and_never_share_a_trainer():
    where, applicants = three_stages(), [trainer(number) for number in range(7)]
    found = matched(where, [served(0), served(1), served(2)], applicants)
    addresses = [node.address for node in applicants]
    assert [set(found[p].trainers) for p in (0, 1)] == [set(addresses[:3]), set(addresses[3:6])]
    assert found[2] == "it has 1 of the 3 trainers that it needs."
    assert sum(found[0].shares_bps) == BPS
    where.spec.check_cuts(found[0].cuts)


def test_only_a_pipeline_with_a_server_and_a_vacancy_hires():
    pipelines = [PipelineState(0), served(1, ANN.address), served(2)]
    found = matched(arena(), pipelines, [ANN, bob := trainer("bob")])
    assert {pipeline: each.trainers for pipeline, each in found.items()} == {2: (bob.address,)}


def test_a_node_that_has_not_applied_is_not_hired():
    assert "0 of the 1" in matched(arena(), [served(0)], [], others=[ANN])[0]


def test_the_fastest_applicant_is_hired():
    fast = trainer("fast", gflops=100.0)
    assert matched(arena(), [served(0)], [ANN, fast])[0].trainers == (fast.address,)


def test_a_refill_keeps_the_sitting_trainers_though_faster_ones_apply():
    sitting, fast = [ANN, trainer("bob")], [trainer(n, gflops=1000.0) for n in range(3)]
    pipeline = served(0, sitting[0].address, None, sitting[1].address)
    lineup = matched(three_stages(), [pipeline], fast, others=sitting)[0]
    assert set(lineup.trainers) == {node.address for node in (*sitting, fast[0])}


def test_applicants_too_small_for_any_split_get_a_reason():
    applicants = [trainer(number, memory_bytes=100) for number in range(3)]
    assert "Cannot fit the model" in matched(three_stages(), [served(0)], applicants)[0]


@pytest.mark.parametrize(
    ("node", "changes", "why"),
    [
        (ANN, {"barred": frozenset([ANN.address])}, "barred"),
        (ANN, {"client": ANN.address}, "barred"),
        (ANN, {"terms": terms_for(allow=(wallet_of("bob").address,))}, "allow list"),
        (trainer("ann", stake=ETHER - 1), {}, "free stake"),
        (trainer("ann", locked=1), {}, "free stake"),
        (trainer("ann", memory_bytes=100), {}, "memory"),
        (trainer("ann", listing=b"\xff"), {}, "cannot be read"),
    ],
)
def test_an_unfit_applicant_is_passed_over_with_the_reason(node, changes, why):
    assert why in why_ineligible(job_for(arena().notice, [served(0)], [node], **changes), node)
    assert "0 of the 1" in matched(arena(), [served(0)], [node], **changes)[0]
