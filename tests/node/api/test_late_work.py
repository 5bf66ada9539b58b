from types import SimpleNamespace

from tdml_node.api.job_views import job_summary
from tests.contracts.world import ADDRESS, LATE, WITH_QUORUM, shared_world


def get(api, path, **params):
    return api.get(path, contract=api.world.reader.address, **params)


def test_late_work_is_shown_with_its_own_round_and_its_share_is_a_reward(late):
    rounds, address = get(late, "/v1/jobs/1/rounds")["items"], ADDRESS["t0"]
    judged, dropped = ({s["address"]: s for s in each["seats"]}[address] for each in rounds[::2])
    assert [(seat["late"], seat["verdict"]) for seat in (judged, dropped)] == [
        (True, "late"),
        (True, None),
    ]
    assert not judged["pending"] and not dropped["pending"]
    (reward,) = get(late, "/v1/rewards", address=address)["items"]
    assert (reward["paid"], reward["compensation"]) == (judged["wage"], dropped["wage"])
    assert get(late, "/v1/jobs/1")["terms"]["quorum"] == 1
    closed = [each for each in late.every("/v1/ledger") if each["kind"] == "LateWorkClosed"]
    assert [each["round"] for each in closed] == [1]


def test_a_job_that_only_waits_for_late_work_says_that_it_is_stopping():
    world = shared_world(2).go_to(*LATE, "close", "commit_late", **WITH_QUORUM, rounds=1)

    def shown(job):
        origin = SimpleNamespace(contract=world.reader.address, updated=job.posted)
        found = job_summary(SimpleNamespace(provenance={job.id: origin}), job)
        return found.status, found.stopping, found.end_reason

    assert shown(world.job) == ("hiring", "completed", None)
    world.close_late()
    assert shown(world.job) == ("settled", None, "completed")
