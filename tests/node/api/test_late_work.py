from tests.contracts.world import ADDRESS


def get(api, path, **params):
    return api.get(path, contract=api.world.reader.address, **params)


def test_late_work_is_shown_with_its_own_round_and_its_share_is_a_reward(late):
    rounds, address = get(late, "/v1/jobs/1/rounds")["items"], ADDRESS["t0"]
    judged, dropped = ({s["address"]: s for s in each["seats"]}[address] for each in rounds[::2])
    assert [(seat["late"], seat["verdict"]) for seat in (judged, dropped)] == [
        (True, "late"),
        (True, None),
    ]
    (reward,) = get(late, "/v1/rewards", address=address)["items"]
    assert (reward["paid"], reward["compensation"]) == (judged["wage"], dropped["wage"])
    assert get(late, "/v1/jobs/1")["terms"]["quorum"] == 1
    closed = [each for each in late.every("/v1/ledger") if each["kind"] == "LateWorkClosed"]
    assert [each["round"] for each in closed] == [1]
