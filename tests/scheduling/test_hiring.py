from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.byzantine.arena import wallet_of
from tdml.protocol.state import AttemptState, Outcome, PipelineState, Stamp
from tdml.protocol.terms import BPS, Role, Verdict
from tdml.scheduling.hiring import TURNS, Market
from tdml.scheduling.timing import measured_paces
from tdml.scheduling.workload import workloads_of
from tests.judging.arenas import arena, three_stages
from tests.scheduling.postings import ETHER, by_address, job_for, priced, server, terms_for, trainer

ANN = trainer("ann")
NOW = 10**9


def served(index, *trainers):
    return PipelineState(index, wallet_of("server", index).address, trainers=trainers)


def posted(where, pipelines, applicants=(), number=1, stages=0, **changes):
    notice = where.notice if stages == 0 else replace(where.notice, stages=stages)
    work = workloads_of(where.spec, notice, len(pipelines))
    fields = {"id": number, "posted": Stamp(10**6 + number, NOW + number, f"0x{number:064x}")}
    fields["terms"] = terms_for(pipelines=len(pipelines), bond=ETHER // 10, round_timeout=600)
    notice = replace(notice, work=work, gas_price=10**9)
    return job_for(notice, pipelines, applicants, **fields | changes)


def hiring(job, nodes, earlier=()):
    chain = SimpleNamespace(nodes=by_address(*nodes), jobs={j.id: j for j in (*earlier, job)})
    return Market(lambda: chain).hiring(job)


def matched(where, pipelines, applicants, others=(), **changes):
    job = posted(where, pipelines, applicants, **changes)
    return hiring(job, [*others, *applicants]).match(where.spec)


def timed(seconds, number=0):
    """An earlier job, in which each trainer committed after so many seconds, or never."""
    pipelines = tuple(served(n, node.address) for n, node in enumerate(seconds))
    opened, closed = Stamp(1, NOW - 1000, ""), Stamp(2, NOW - 100, "")
    verdicts = {n.address: Verdict.ACCEPTED if s else Verdict.ABSENT for n, s in seconds.items()}
    attempt = AttemptState(
        *(1, 1, pipelines, "", "", opened.timestamp + 600, 0, opened),
        committed_at={node.address: opened.timestamp + s for node, s in seconds.items() if s},
        outcome=Outcome(b"", "", "", True, None, verdicts, {}, closed),
    )
    return posted(arena(), pipelines, number=number, history=(attempt,))


def winners(nodes, jobs, earlier=()):
    found = (
        hiring(posted(arena(), [served(0)], number=n + 1), nodes, earlier) for n in range(jobs)
    )
    return Counter(each.ranked(Role.TRAINER)[0] for each in found)


def test_pipelines_never_share_a_trainer_and_seat_the_winners_in_order_of_registration():
    where, applicants = three_stages(), [trainer(number) for number in range(7)]
    pipelines = [served(0), served(1), served(2)]
    found = matched(where, pipelines, applicants)
    best = hiring(posted(where, pipelines, applicants), applicants).ranked(Role.TRAINER)[:6]
    hired = [node.address for node in applicants if node.address in best]
    assert [*found[0].trainers, *found[1].trainers] == hired
    assert found[2] == "it has 1 of the 3 trainers that it needs."
    assert sum(found[0].shares_bps) == BPS
    where.spec.check_cuts(found[0].cuts)


@pytest.mark.parametrize("first", [0, 1])
def test_servers_agree_whichever_of_them_staffs_first(first):
    where, applicants = three_stages(), [trainer(number) for number in range(9)]
    pipelines = [served(0), served(1)]
    before = matched(where, pipelines, applicants)
    pipelines[first] = served(first, *before[first].trainers)
    assert matched(where, pipelines, applicants) == {1 - first: before[1 - first]}


def test_only_a_pipeline_with_a_server_and_a_vacancy_hires():
    pipelines = [PipelineState(0), served(1, ANN.address), served(2)]
    found = matched(arena(), pipelines, [ANN, bob := trainer("bob")])
    assert {pipeline: each.trainers for pipeline, each in found.items()} == {2: (bob.address,)}


def test_a_node_that_has_not_applied_or_is_unfit_is_not_hired():
    assert "0 of the 1" in matched(arena(), [served(0)], [], others=[ANN])[0]
    assert "0 of the 1" in matched(arena(), [served(0)], [trainer("ann", locked=ETHER)])[0]


def test_a_newcomer_gets_its_share_among_equals_whatever_they_declare():
    veterans = [trainer(number, gflops=10.0**number) for number in range(3)]
    won = winners([*veterans, ANN], 200, [timed(dict.fromkeys(veterans, 1))])
    assert len(won) == 4
    assert all(30 <= count <= 70 for count in won.values())


def test_a_head_start_while_the_round_before_was_judged_does_not_pass_for_speed():
    job = timed({ANN: 40})
    second = replace(job.history[0], round=2)
    sealed = Stamp(1, second.outcome.at.timestamp - 120, "")
    first = replace(job.history[0], sealed=sealed, commitments={ANN.address: None})
    first = replace(first, outcome=replace(first.outcome, verdicts={}), committed_at={})

    def pace(*history):
        return measured_paces([replace(job, history=history)], NOW, 4.0)[ANN.address]

    assert pace(first, second) == pace(*timed({ANN: 160}).history) == pace(second) + 2


def test_the_cheapest_is_hired():
    cheap = trainer("cheap", listed=priced(0.9))
    assert winners([ANN, cheap], 20) == {cheap.address: 20}


@pytest.mark.parametrize("seconds", [40, None], ids=["slow", "absent"])
def test_one_that_was_measured_slower_loses_unless_it_is_much_cheaper(seconds):
    braggart = trainer("braggart", gflops=1e6, listed=priced(0.9))
    record = [timed({ANN: 1, braggart: seconds})]
    assert winners([ANN, braggart], 20, record) == {ANN.address: 20}
    assert winners([trainer("new"), braggart], 20, record) == {wallet_of("new").address: 20}
    assert winners([ANN, trainer("braggart", listed=priced(0.4))], 20, record) == {
        braggart.address: 20
    }


def test_one_slow_round_among_quick_ones_is_no_record():
    record = [timed({ANN: seconds}, -n) for n, seconds in enumerate([300, 1, 1])]
    assert ANN.address in winners([ANN, trainer("bob")], 20, record)


def test_an_address_made_after_the_posting_cannot_win_the_draw():
    job = posted(arena(), [served(0)])
    ground = [trainer(number, registered=job.posted) for number in range(30)]
    assert hiring(job, [*ground, ANN]).ranked(Role.TRAINER)[0] == ANN.address


def test_an_applicant_is_ranked_by_what_it_does_ask():
    bait = trainer("bait", listed=priced(0.5))
    job = posted(arena(), [served(0)], [ANN, bait], contracts_version=2)
    fair = hiring(job, [ANN, bait]).admission.ask(ANN)
    job = replace(job, asks={ANN.address: fair, bait.address: fair + fair // 10})
    assert hiring(job, [ANN, bait]).applicants(Role.TRAINER)[0] == ANN.address


def test_only_those_that_would_be_hired_apply_and_the_next_do_if_they_are_down():
    nodes, job = [trainer(number) for number in range(30)], posted(arena(), [served(0), served(1)])
    found = hiring(job, nodes)
    ranked, turn = found.ranked(Role.TRAINER), found.turn_seconds

    def applying(found, waited):
        return {node.address for node in nodes if found.is_turn_of(node, waited)}

    assert applying(found, 0) == set(found.awaited(Role.TRAINER, 0)) == set(ranked[:2])
    assert applying(found, turn) == set(ranked[:6])
    assert found.awaited(Role.TRAINER, turn) == ranked[2:4]
    assert applying(found, (TURNS - 1) * turn) == set(ranked)
    assert found.awaited(Role.TRAINER, TURNS * turn) == []
    full = hiring(replace(job, applicants=dict.fromkeys(ranked[:2], Role.TRAINER)), nodes)
    assert applying(full, 10**6) == set(ranked[:2])  # however slow the servers are


def test_nobody_waits_for_a_node_whose_seats_are_taken():
    busy = trainer("busy", listed=priced(0.5) | {"max_jobs": 1})
    earlier = [posted(arena(), [served(0, busy.address)], number=0)]
    found = hiring(posted(arena(), [served(0)]), [busy, ANN], earlier)
    assert found.awaited(Role.TRAINER, 0) == [ANN.address]


def test_servers_are_hired_by_price_too():
    servers = [
        server("dear"),
        server("first", listed=priced(0.9)),
        server("next", listed=priced(0.5)),
    ]
    job = posted(arena(), [PipelineState(0), PipelineState(1)], servers)
    assert hiring(job, servers).servers() == [(0, servers[1].address), (1, servers[2].address)]


def test_a_refill_keeps_the_sitting_trainers_though_cheaper_ones_apply():
    sitting = [ANN, trainer("bob")]
    cheap = [trainer(n, listed=priced(0.5 + n / 10)) for n in range(3)]
    pipeline = served(0, sitting[0].address, None, sitting[1].address)
    lineup = matched(three_stages(), [pipeline], cheap, others=sitting)[0]
    assert set(lineup.trainers) == {node.address for node in (*sitting, cheap[0])}


def test_applicants_too_small_for_any_split_get_a_reason_or_are_passed_over():
    small = [trainer(number, memory_bytes=100, listed=priced(0.5)) for number in range(3)]
    assert "Cannot fit the model" in matched(three_stages(), [served(0)], small)[0]
    large = [trainer(number) for number in range(3, 6)]
    lineup = matched(three_stages(), [served(0)], [*small, *large])[0]
    assert set(lineup.trainers) == {node.address for node in large}
    whole = matched(three_stages(), [served(0)], [*small, ANN], stages=None)[0]
    assert whole.trainers == (ANN.address,)


def test_the_client_is_told_of_the_nodes_that_came_nearest():
    stranger, old = trainer("stranger"), trainer("old", versions=(1,))
    dear = trainer("dear", listed=priced(min_wage=ETHER))
    job = posted(arena(), [served(0)])
    allow = tuple(node.address for node in (old, dear, ANN))
    job = replace(job, terms=replace(job.terms, allow=allow))
    said = hiring(job, [stranger, old, dear, ANN]).why_unfilled(Role.TRAINER)
    assert f"{dear.address} cannot be hired: the job pays" in said and "--min-wage" in said
    assert f"{ANN.address} has not applied" in said
    assert stranger.address not in said
