from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tdml.core import digest_of
from tdml.judging.report import Enrolment
from tdml.protocol.reasons import Reason
from tdml.protocol.state import EndReason
from tdml.protocol.terms import BPS, MAX_EARLY_CLOSES, Verdict
from tdml.rpc.errors import NotYetError, RefusedError
from tdml.services.serving import OwnerPoll, Sample, SeatPoll
from tdml.serving.metering import rows_paid
from tdml.serving.windows import commitment_to, earliest_close
from tdml_node.validator.serving import turns
from tdml_node.validator.serving.coordinator import CLOSED_BY_OWNER, OWNER_GONE
from tests.contracts.world import ADDRESS, BOND, JOB, NAME, WALLETS, refused, shared_world
from tests.node.validator.serving.services import ROWS, WINDOW, WINDOWS, Service, accepted

STANDING_BY, WHOLE = 180, 1800
"""A trainer's wage for a window with no rows, and for a full one."""


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        world, folder = shared_world(2), tmp_path_factory.mktemp("first")
        first = Service(world, accepted(world), folder, monkeypatch)
        first.run(lambda: first.window)
    assert first.sent == ["hire_servers", "turn_window"]
    return world, world.chain.snapshot()


@pytest.fixture
def service(started, tmp_path, monkeypatch):
    """Pipelines 0 and 1 serve in window 1."""
    service = Service(*started, tmp_path, monkeypatch)
    service.step()
    assert (service.window, service.serving, service.sent) == ((1, [0, 1]), [0, 1], [])
    return service


def trainer_of(service, pipeline):
    name = service.names(pipeline)[1]
    return name, ADDRESS[name]


def test_only_as_many_replicas_are_hired_as_the_owner_wants(service):
    assert [len(each.seats) for each in service.job.pipelines] == [2, 2, 0]


def test_a_steady_window_takes_one_transaction_and_pays_for_work_and_for_standing_by(service):
    (_, busy), (_, idle), version = (
        trainer_of(service, 0),
        trainer_of(service, 1),
        service.news.version,
    )
    for rows in (1, 250, 500):
        service.owner_tallies[0] = service.tally(0, rows)
        service.step(WINDOW // 4)
    assert service.sent == []
    service.finish_window()
    assert (service.sent, service.window) == (["turn_window"], (2, [0, 1]))
    assert service.job.current.sealed and service.news.version == version
    wages = service.job.history[0].wages
    assert (wages[busy], wages[idle]) == ((STANDING_BY + WHOLE) // 2, STANDING_BY)
    service.world.check_ledger()


def test_an_owner_that_hides_its_total_pays_by_the_one_that_a_seat_holds(service):
    service.owner_tallies[0], service.seat_tallies[0] = service.tally(0, 9), service.tally(0, 700)
    service.finish_window()
    assert rows_paid(service.job, 0, ROWS) == 700


def test_the_budget_is_a_cap_and_the_last_window_is_drained_and_ends_the_service(service):
    service.owner_tallies = {n: service.tally(n, 100 * WINDOWS * ROWS) for n in (0, 1)}
    for _ in range(WINDOWS - 1):
        service.finish_window()
    service.drains = False
    service.finish_window()
    assert (service.window, service.serving) == ((WINDOWS, [0, 1]), [])
    service.drains = True
    service.step()
    job = service.job
    assert (job.end_reason, service.sent) == (EndReason.COMPLETED, ["turn_window"] * WINDOWS)
    assert job.payouts[trainer_of(service, 0)[1]] == WINDOWS * WHOLE
    assert job.refund == WINDOWS * job.terms.pipeline_wage  # of the pipeline that was not wanted


def test_scaling_up_and_down_turns_early_and_a_replica_that_leaves_is_drained_and_audited(service):
    service.wants = 3
    service.run(lambda: service.serving == [0, 1, 2])
    assert service.window == (2, [0, 1, 2])

    service.wants, service.drains = 2, False
    service.step(5)
    assert (service.window, service.serving) == ((2, [0, 1, 2]), [0, 1])
    service.drains, service.audits.waiting_for = True, {trainer_of(service, 2)[1]}
    service.step(5)
    assert service.window == (2, [0, 1, 2])
    service.audits.waiting_for = {trainer_of(service, 0)[1]}
    service.step()
    assert service.window == (3, [0, 1])

    service.wants = 3  # its seats were kept
    service.run(lambda: service.serving == [0, 1, 2])
    assert service.sent == ["hire_servers", *["turn_window"] * 3]


def test_a_replica_that_stays_unwanted_gets_its_seats_released(service):
    service.wants = 1
    service.run(lambda: not service.names(1), seconds=9)
    assert service.serving == [0]
    assert {each.reason for each in service.job.dismissals} == {"The owner wants fewer replicas."}


def test_an_owner_that_never_drains_and_audits_that_never_end_hold_no_window_for_ever(service):
    service.wants, service.drains = 1, False
    service.audits.waiting_for = {trainer_of(service, 1)[1]}
    service.step()
    deadline = service.job.deadline
    service.step(2 * WINDOW)
    assert service.window == (1, [0, 1])
    service.step(deadline - service.world.chain.now - 200)
    assert service.window == (2, [0]) and service.job.history[0].outcome.at.timestamp < deadline


def test_windows_are_not_used_up_by_an_owner_that_keeps_changing_its_mind(service):
    began = service.job.current.opened.timestamp
    for _ in range(MAX_EARLY_CLOSES + 1):
        service.wants = 3 - service.wants
        for _ in range(3):
            service.step()
    assert service.world.chain.now - began < WINDOW / 2
    assert len(service.job.history) == MAX_EARLY_CLOSES

    service.world.chain.now = earliest_close(service.job)
    with refused("TooEarly"):
        service.world.validator.turn_window(
            JOB, service.coordinator.turns._closing(service.job, service.job.current), None
        )
    service.step(1)
    assert len(service.job.history) == MAX_EARLY_CLOSES + 1


def test_a_dead_trainer_is_paid_for_its_window_and_replaced_under_the_same_server(service):
    (name, address), server = trainer_of(service, 1), service.names(1)[0]
    service.down.add(name)
    service.run(lambda: service.window == (2, [0]), seconds=4)
    assert service.job.history[0].wages[address] == STANDING_BY
    service.run(lambda: service.serving == [0, 1], seconds=4)
    assert service.names(1)[0] == server
    assert [each.address for each in service.job.dismissals] == [address]


def test_a_seat_that_comes_back_soon_keeps_its_place(service):
    service.down.add(trainer_of(service, 1)[0])
    service.run(lambda: service.window == (2, [0]), seconds=4)
    service.down.clear()
    service.run(lambda: service.serving == [0, 1])
    assert service.sent == ["turn_window"] * 2


def test_a_replica_that_polls_and_fails_its_owner_is_dismissed_whole(service):
    seats, service.failing = service.job.pipelines[1].seats, service.news.replicas[1:]
    service.run(lambda: service.serving == [0, 1] and service.job.dismissals)
    assert {each.address for each in service.job.dismissals} == {seat.address for seat in seats}


def test_a_convict_leaves_the_news_at_once_is_slashed_and_replaced_even_across_a_restart(service):
    (name, address), service.drains = trainer_of(service, 0), False
    service.audits.find_wrong(name)
    service.step()
    assert (service.serving, service.news.convictions[0].seat) == ([1], address)
    service.restart()
    service.drains = True
    service.run(lambda: service.serving == [0, 1])
    assert service.job.history[0].outcome.reasons[address] == Reason.WRONG_ANSWER
    service.wants = 0
    service.run(lambda: service.job.settled)
    assert (service.job.slashed, service.job.end_note) == ({address: BOND}, CLOSED_BY_OWNER)
    service.world.check_ledger()


def test_a_liar_that_resigns_just_before_the_turn_is_still_audited(service):
    name, address = trainer_of(service, 0)
    service.audits.waiting_for = {address}
    service.just_before_turns = [lambda: service.world[name].resign(JOB)]
    service.finish_window()
    service.step()
    assert (service.window, service.serving) == ((1, [0, 1]), [1])
    service.audits.find_wrong(name)
    service.audits.waiting_for = ()
    service.step()
    assert service.window == (2, [1]) and address in service.job.convicted


def test_a_second_commitment_just_before_the_turn_costs_its_signer_and_one_step(service):
    name, address = trainer_of(service, 0)
    second = service.world.signed(name)
    service.just_before_turns = [lambda: service.world.stranger.commit(JOB, [second])]
    service.finish_window()
    service.step()
    assert service.window == (2, [1])
    assert service.job.history[0].outcome.verdicts[address] is Verdict.FRAUD


def test_a_cancel_just_before_the_turn_still_pays_for_the_window(service):
    service.seat_tallies[0] = service.tally(0, ROWS)
    service.just_before_turns = [lambda: service.world.client.cancel(JOB)]
    service.finish_window()
    service.step()
    assert service.job.end_reason is EndReason.CANCELLED
    assert service.job.payouts[trainer_of(service, 0)[1]] == WHOLE


def test_a_server_that_staffs_anew_before_every_turn_is_dismissed(service, monkeypatch):
    monkeypatch.setattr(turns, "MAX_LINE_UPS", 1)
    world, plan = service.world, service.job.pipelines[0].plan
    server, *friends = service.job.applicants

    def restaff():
        for trainer in filter(None, service.job.pipelines[2].trainers):
            world[NAME[trainer]].resign(JOB)
        world[NAME[server]].staff(JOB, 2, [friends.pop()], [BPS], plan)

    world.validator.hire_servers(JOB, [(2, server)])
    service.just_before_turns, service.staffs = [restaff, restaff], False
    service.finish_window()
    service.run(lambda: service.window == (2, [0, 1]), seconds=0, most_steps=2)
    assert [each.address for each in service.job.dismissals] == [server]


def test_a_service_whose_owner_vanishes_pays_what_is_owed_and_ends(service):
    service.seat_tallies[0] = service.tally(0, ROWS)
    service.step(WINDOW // 2)
    service.down.add("client")
    service.run(lambda: service.job.settled, seconds=8)
    job = service.job
    assert (job.end_note, len(job.history)) == (OWNER_GONE, 2)
    assert job.payouts[trainer_of(service, 0)[1]] == WHOLE + STANDING_BY and not job.slashed


def test_the_validators_own_lapse_costs_no_seat_its_place_and_does_not_end_the_service(service):
    service.down = {"client", *service.names(0), *service.names(1)}
    service.world.chain.now += 2 * WINDOW
    service.coordinator.node.watch.note_lapse()
    service.step(5)
    service.down.clear()
    service.step()
    assert (service.sent, service.window) == (["turn_window"], (2, [0, 1]))


def test_a_restart_before_every_step_pays_no_row_twice_and_loses_none(service):
    for rows, seconds in [(300, WINDOW), (1900, WINDOW), (1900, WINDOW)]:
        service.seat_tallies[0], seen = service.tally(0, rows), service.news.version
        service.world.chain.now += seconds
        service.restart()
        service.step()
        assert service.news.version > seen and service.serving == [0, 1]
    address = trainer_of(service, 0)[1]
    assert [each.outcome.usage_bps.get(address, BPS) for each in service.job.history] == [
        3000,
        BPS,
        6000,
    ]
    assert service.sent == ["turn_window"] * 3


def test_a_drain_from_before_a_restart_does_not_count_after_it(service):
    service.world.chain.now += 1
    service.restart()
    stale = OwnerPoll(JOB, 1, service.news.version, drained=service.news.version)
    service.calls._poll_as_owner(ADDRESS["client"], stale)
    service.down.add("client")
    service.step()
    assert service.window == (1, [0, 1])


def test_with_no_replica_left_no_window_is_paid_for_and_the_service_ends_in_time(service):
    for name, address in ADDRESS.items():
        if address in service.job.applicants:
            service.world[name].withdraw_application(JOB)
    for pipeline in (0, 1):
        service.world[service.names(pipeline)[1]].resign(JOB)
    service.run(lambda: service.window is None)
    service.run(lambda: not service.job.running, seconds=50)
    assert len(service.job.history) == 1 and not service.job.fees_forfeited
    assert service.job.end_note.startswith("No replica could be staffed in time.")


def test_only_the_owner_and_the_seats_are_heard_and_only_what_they_can_prove(service):
    calls, job, stranger = service.calls, service.job, ADDRESS["stranger"]
    name, address = trainer_of(service, 0)
    due = commitment_to(job, job.seat(address), 2, 1)
    sample = Sample(service.tally(0, 1), ())
    other_job = replace(service.tally(0, 5).request, job=2).sign(service.domain, WALLETS["client"])
    forbidden = {
        "does not own": lambda: calls._poll_as_owner(address, OwnerPoll(JOB, 0)),
        "does not own job": lambda: calls._take_sample(stranger, sample, iter(())),
        "not hired": lambda: calls._poll_as_seat(stranger, SeatPoll(JOB)),
        "not the validator": lambda: calls._poll_as_seat(address, SeatPoll(2)),
        "owner of job 1 signed": lambda: calls._poll_as_seat(
            address, SeatPoll(JOB, service.tally(0, 5, name))
        ),
        "That total": lambda: calls._poll_as_seat(address, SeatPoll(JOB, other_job)),
        "caller's signature": lambda: calls._poll_as_seat(
            address, SeatPoll(JOB, None, due.sign(service.domain, WALLETS["stranger"]))
        ),
    }
    for words, call in forbidden.items():
        with pytest.raises(RefusedError, match=words):
            call()
    service.finish_window()
    assert service.window == (2, [0, 1]) and rows_paid(service.job, 0, ROWS) == 0

    service.coordinator.turns = None
    with pytest.raises(NotYetError):
        calls._poll_as_owner(job.client, OwnerPoll(JOB, 2))


def test_a_seat_that_changes_its_numerics_serves_again_only_in_the_next_window(service):
    """Each new replica is sampled afresh, which would use the window's quota of audits up."""
    (name, address), before = trainer_of(service, 1), service.news.replicas[1]
    held = service.coordinator.service.job_store.job(service.job)
    first = held.enrolled[address]
    numerics = replace(first.enrolment.numerics, probe=digest_of(b"another"))
    enrolment = Enrolment.sign(numerics, service.domain, JOB, WALLETS[name])
    held.enrol(address, replace(first, enrolment=enrolment))
    service._play_owner()
    assert (service.window, service.serving) == ((1, [0, 1]), [0])
    service.step()
    assert (service.window, service.serving) == ((2, [0, 1]), [0, 1])
    assert service.news.replicas[1].numerics != before.numerics


def test_the_owner_hears_of_samples_that_could_not_be_replayed(service):
    queue, sample = service.audits._queue, SimpleNamespace(input=digest_of(b"rows"))
    for replayed in (True, False):
        queue.finish(sample, replayed=replayed)
        service.step()
        assert service.news.dropped == (not replayed)
