import itertools
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tdml.chain import abi
from tdml.chain.contracts import DEPLOYMENTS
from tdml_node.api.entries import KINDS
from tests.contracts.world import ADDRESS
from tests.node.api.live import MARKUP, MONEY, WAITING
from tests.wallets import seeded_wallet


def walk(value, name=""):
    yield name, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from walk(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from walk(item, name)


def test_figures_equal_the_contracts_to_the_wei(history, api):
    history.check(api)


def test_a_settled_job_accounts_for_its_whole_budget(api):
    job, lines = api.get("/v1/jobs/1"), api.every("/v1/rewards", job=1)
    assert sum(int(line["paid"]) for line in lines) + int(job["refund"]) == int(job["budget"])
    assert {line["address"]: line["paid"] for line in lines if line["paid"] != "0"} == job[
        "payouts"
    ]
    lost = {line["address"]: line["slashed"] for line in lines if line["status"] == "forfeited"}
    bond = str(MONEY["bond"])
    assert lost == job["slashed"] == {ADDRESS["t1"]: bond, ADDRESS["spare"]: bond}
    cheat = api.get(f"/v1/nodes/{ADDRESS['t1']}")
    assert (cheat["slashed"], cheat["paid"], cheat["verdicts"]["fraud"]) == (bond, "0", 1)
    assert api.get(f"/v1/nodes/{ADDRESS['t0']}")["paid"] == job["payouts"][ADDRESS["t0"]]


def test_rounds_give_each_verdict_with_its_reason_challenge_and_appeal(api):
    rounds = api.every("/v1/jobs/1/rounds")
    assert [(r["round"], r["attempt"], r["status"], r["loss"]) for r in rounds] == [
        (1, 1, "advanced", 0.75),
        (2, 1, "failed", None),
        (2, 2, "advanced", 0.5),
        (3, 1, "cut-short", None),
    ]
    seats = {seat["address"]: seat for seat in rounds[0]["seats"]}
    cheat, challenged, appealed = (seats[ADDRESS[name]] for name in ("t1", "t0", "t2"))
    assert (cheat["verdict"], cheat["wage"]) == ("fraud", "0")
    assert cheat["reason"] == "exact replay contradicts its trace"
    assert challenged["challenge"]["segments"] == 2 and challenged["challenge"]["answer"]
    assert [appeal["ruling"] for appeal in appealed["appeals"]] == ["restored"]
    assert seats[ADDRESS["s0"]]["stage"] is None
    assert [(p["round"], p["loss"]) for p in api.every("/v1/jobs/1/losses")] == [
        (1, 0.75),
        (2, 0.5),
    ]


def test_a_job_says_why_it_waits_and_who_was_dismissed(api):
    assert api.get("/v1/jobs/2")["waiting"]["text"] == WAITING
    over = api.get("/v1/jobs/1")
    assert over["waiting"] is None and len(over["announcements"]) == 1
    assert [each["address"] for each in over["dismissals"]] == [ADDRESS["s1"]]


def test_a_job_gives_its_arithmetic_and_a_node_whether_it_runs_portable_jobs(api):
    notices = [api.get(f"/v1/jobs/{job}")["notice"] for job in (1, 2)]
    assert [each["arithmetic"] for each in notices] == ["native", "portable"]
    nodes = api.every("/v1/nodes")
    assert {each["role"] for each in nodes if each["portable"]} == {"validator"}
    assert api.get(f"/v1/nodes/{ADDRESS['spare']}")["portable"] is False


def test_junk_on_the_chain_is_null_and_markup_is_left_as_it_was(api):
    assert [job["name"] for job in api.every("/v1/jobs")] == [None, "waits", MARKUP]
    assert api.get("/v1/jobs/3")["notice"] is None
    assert api.get(f"/v1/nodes/{ADDRESS['spare']}")["hardware"] is None
    assert api.get(f"/v1/nodes/{ADDRESS['t1']}")["hardware"]["device"] == MARKUP


def test_every_source_links_to_the_events_of_its_transaction(api):
    paths = ["/v1/jobs/1", "/v1/jobs/1/rounds", "/v1/nodes", "/v1/rewards"]
    found = [value for path in paths for _, value in walk(api.get(path))]
    sources = {each["link"]: each for each in found if isinstance(each, dict) and "link" in each}
    assert len(sources) > 20
    for link, source in sources.items():
        entries = api.get(link)["items"]
        assert entries and all(entry["source"] == source for entry in entries)


def test_no_entry_has_a_number_that_javascript_would_round(api, upgraded, late):
    entries = [entry for each in (api, upgraded, late) for entry in each.every("/v1/ledger")]
    assert {entry["kind"] for entry in entries} == set(KINDS)
    wide = {
        abi.Fields([field], {}).names[0]
        for deployment in DEPLOYMENTS.values()
        for kind in deployment.kinds
        for _, field in walk(deployment.artifacts.entries("event")[kind]["inputs"])
        if isinstance(field, dict)
        and (bits := re.match(r"uint(\d+)", field["type"]))
        and int(bits[1]) > 64
    }
    assert {"budget", "wages", "pipeline_wage"} <= wide
    details = [entry["details"] for entry in entries]
    assert [name for name, value in walk(details) if name in wide and type(value) is int] == []


def test_an_entry_is_filed_under_the_addresses_that_it_names_and_not_those_in_its_text(api):
    for entry in api.every("/v1/ledger"):
        fields = [value for name, value in walk(entry["details"]) if name != "text"]
        assert set(entry["addresses"]) == {name for name in ADDRESS.values() if name in fields}
    assert api.every("/v1/ledger", address=ADDRESS["stranger"]) == []


def test_every_mix_of_filters_gives_the_matching_entries(api):
    entries = api.every("/v1/ledger")
    sample = next(each for each in entries if each["kind"] == "Committed")
    address, transaction = sample["addresses"][0], sample["source"]["transaction"]
    filters = {
        "job": (1, lambda entry: entry["job"] == 1),
        "kind": ("Committed", lambda entry: entry["kind"] == "Committed"),
        "address": (address.upper(), lambda entry: address in entry["addresses"]),
        "transaction": (transaction, lambda entry: entry["source"]["transaction"] == transaction),
    }
    for size in range(1, 5):
        for names in itertools.combinations(filters, size):
            found = api.every("/v1/ledger", limit=9, **{name: filters[name][0] for name in names})
            assert found == [e for e in entries if all(filters[name][1](e) for name in names)]


@pytest.mark.parametrize(
    ("path", "params"),
    [
        ("/v1/jobs", {}),
        ("/v1/jobs/1/rounds", {"order": "asc"}),
        ("/v1/jobs/1/rounds", {"order": "desc"}),
        ("/v1/nodes", {"role": "trainer"}),
        ("/v1/rewards", {}),
        ("/v1/rewards", {"job": 1, "status": "paid"}),
        ("/v1/ledger", {"order": "asc", "kind": "Applied"}),
    ],
)
def test_small_pages_add_up_to_one_large_page(api, path, params):
    whole = api.get(path, limit=500, **params)
    assert len(whole["items"]) > 2 and whole["next_cursor"] is None
    assert api.every(path, limit=1, **params) == api.every(path, limit=2, **params)
    assert api.every(path, limit=2, **params) == whole["items"]


def test_filters_take_an_address_in_any_case(api):
    address = ADDRESS["t0"]
    for spelling in (address.lower(), address.upper(), address[2:]):
        assert api.get(f"/v1/nodes/{spelling}")["address"] == address
        assert [line["address"] for line in api.every("/v1/rewards", address=spelling)] == [address]
    waiting = api.every("/v1/jobs", client=ADDRESS["client"].lower(), status="hiring")
    assert [job["id"] for job in waiting] == [2]
    assert api.every("/v1/jobs", validator=address) == api.every("/v1/rewards", job=9) == []


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/v1/jobs/9", 404, "no job 9: 3 were posted"),
        ("/v1/jobs/9/rounds", 404, "no job 9"),
        (f"/v1/nodes/{ADDRESS['client']}", 404, "had not registered"),
        ("/v1/job", 404, "/docs lists the routes"),
        ("/static/missing.js", 404, "nothing at"),
        ("/v1/jobs/one", 422, "`id` cannot be 'one'"),
        ("/v1/nodes/0x12", 422, "40 hex digits"),
        ("/v1/ledger?adress=1", 422, "no parameter 'adress'"),
        ("/v1/ledger?limit=501", 422, "500"),
        ("/v1/ledger?kind=Slashed", 422, "'RoundClosed'"),
        (f"/v1/ledger?job={2**64}", 422, "`job`"),
        ("/v1/ledger?cursor=1-0-00000000", 409, "reorganised"),
        ("/v1/ledger?cursor=99999999999-9999999-00000000", 409, "no entry"),
        ("/v1/rewards?cursor=7", 422, "`next_cursor`"),
        ("/v1/stream?cursor=%0A", 422, "`id` of a ledger entry"),
    ],
)
def test_a_refusal_names_its_cause(api, path, status, cause):
    response = api.http.get(path)
    assert response.status_code == status
    assert cause in response.json()["detail"]


def test_a_health_check_may_use_head_and_nothing_may_write(api):
    assert api.http.head("/healthz").status_code == 200
    refused = api.http.post("/v1/jobs")
    assert refused.status_code == 405 and "only reads" in refused.json()["detail"]


def test_the_stream_resumes_then_follows_the_chain(history, api):
    *_, before, last = api.every("/v1/ledger", kind="Admitted", order="asc")
    newcomer = seeded_wallet().address
    with api.stream({"Last-Event-ID": before["id"]}, kind="Admitted") as messages:
        assert next(messages)[2]["health"] == "live"
        entries = (message for message in messages if message[0] != "status")
        assert next(entries) == ("entry", last["id"], last)
        history.owner.admit(newcomer)
        assert next(entries)[2]["addresses"] == [newcomer]


def test_openapi_types_every_answer_and_resolves_every_reference(api):
    document = api.get("/openapi.json")
    schemas = document["components"]["schemas"]
    references = {value.rpartition("/")[2] for name, value in walk(document) if name == "$ref"}
    assert references == set(schemas)
    assert schemas["Node"]["properties"]["stake"]["type"] == "string"
    assert set(schemas["JobDetail"]["required"]) == set(api.get("/v1/jobs/1"))


def test_metrics_count_the_chain_and_label_requests_by_route(api):
    api.get("/v1/jobs/1")
    api.http.get("/made-up")
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(api.http.get("/metrics").text)
        for sample in family.samples
    }
    assert samples["tdml_index_live",] == samples["tdml_verdicts", "fraud"] == 1
    assert samples["tdml_burnt_wei",] == float(2 * MONEY["bond"])
    assert samples["tdml_api_request_seconds_count", "/v1/jobs/{id}", "200"] >= 1
    assert not any("/made-up" in key for key in samples)
