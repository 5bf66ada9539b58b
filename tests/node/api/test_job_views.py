"""The API and `tdml status` say the same of every kind of job."""

from tests.client.statuses import status_of
from tests.contracts.world import ADDRESS

MODES = {
    "local-steps": ["staged", "cancelled", "long"],
    "gradient": ["coded", "async", "old gradient"],
    "map": ["map", "old map"],
    "federated": ["federated"],
    "service": ["service"],
    "unknown": ["old and new", "future", "junk"],
}


def both(gallery, name):
    number = gallery.world.numbers[name]
    return gallery.get(f"/v1/jobs/{number}"), *status_of(gallery.world.ledger.jobs[number])


def test_a_job_has_its_mode_or_says_why_that_is_unknown(gallery):
    for mode, names in MODES.items():
        for name in names:
            job, words, document = both(gallery, name)
            assert job["mode"] == document["mode"] == mode, name
            assert f"mode {job['mode_title']} status" in words
            assert (job["mode_note"] is not None) == (mode == "unknown")
            assert (job["mode_note"] or "") in words
            if mode not in ("local-steps", "federated"):
                assert not any(each in words for each in ("stage", "top ", "aggregate"))


def test_status_gives_the_rulings_that_stand(gallery):
    _, words, _ = both(gallery, "overturned")
    assert f"To be slashed: validator {ADDRESS['validator']}, 2.0" in words
    assert f"Conviction overturned: trainer {ADDRESS['t2']}" in words
    assert "cleared on appeal" in words and "fraud" not in words and "contradicts" not in words

    job, words, document = both(gallery, "long")
    (penalty,) = job["penalties"]
    assert f"Slashed: trainer {ADDRESS['t2']}, 0.1" in words
    assert "round 1: exact replay contradicts its trace" in words
    assert document["penalties"][0]["transaction"] == penalty["source"]["transaction"] in words


def test_penalties_and_cost_are_what_the_contracts_took_and_paid(gallery):
    for name in gallery.world.numbers:
        job, _, document = both(gallery, name)
        standing = {each["address"]: each for each in job["penalties"] if each["stands"]}
        assert standing.keys() == {*job["convicted"], *job["slashed"]}, name
        assert job["cost"] == document["cost"]
        if job["settled"]:
            assert {who: each["amount"] for who, each in standing.items()} == job["slashed"]
            assert int(job["cost"]) + int(job["refund"]) == int(job["budget"])


def test_a_seats_listed_wage_is_what_a_round_paid_it(gallery):
    job, *_ = both(gallery, "staged")
    listed = {each["server"]: each["server_pay"] for each in job["pipelines"]}
    listed |= {s["trainer"]: s["pay"] for each in job["pipelines"] for s in each["stages"]}
    (first,) = gallery.get(f"/v1/jobs/{job['id']}/rounds", round=1)["items"]
    assert {s["address"]: s["wage"] for s in first["seats"]} == {
        who: pay["wage"] for who, pay in listed.items()
    }


def test_rounds_can_be_read_from_an_offset_in_either_order(gallery):
    path = f"/v1/jobs/{gallery.world.numbers['long']}/rounds"
    for order, offsets in (("asc", [20, 21, 22]), ("desc", [22, 21, 20])):
        found = gallery.every(path, offset=20, limit=2, order=order)
        assert [each["offset"] for each in found] == offsets


def test_openapi_describes_every_field_and_parameter(api):
    document = api.get("/openapi.json")
    fields = {
        f"{name}.{field}": each
        for name, schema in document["components"]["schemas"].items()
        for field, each in schema.get("properties", {}).items()
    }
    for path, route in document["paths"].items():
        fields |= {f"{path} {each['name']}": each for each in route["get"].get("parameters", [])}
    assert {"Terms.round_interval_seconds", "/v1/jobs/{id} id"} <= fields.keys()
    of_types = ("", "In wei or token units, as decimal text.")
    assert [name for name, each in fields.items() if each.get("description", "") in of_types] == []
