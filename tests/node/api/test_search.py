import pytest

from tests.contracts.world import ADDRESS

T2, CLIENT = ADDRESS["t2"], ADDRESS["client"]


def spellings(hexadecimal):
    digits = hexadecimal[2:]
    return [
        hexadecimal,
        hexadecimal.lower(),
        hexadecimal.upper(),
        digits.swapcase(),
        f" {hexadecimal}\n",
        f"\u200b{hexadecimal[:9]} {hexadecimal[9:]}\u00a0",
        f'"{hexadecimal}",',
        hexadecimal[:9],
        digits[:8].upper(),
        f"{hexadecimal[:6]}…{hexadecimal[-4:]}",
        f"{hexadecimal[:6]}...{hexadecimal[-4:]}",
    ]


def found(api, route, q, field):
    return [item[field] for item in api.every(f"/v1/{route}", q=q)]


def test_an_address_is_found_whole_or_in_part_however_it_is_written(api):
    entries = api.every("/v1/ledger", address=T2)
    for q in [*spellings(T2), T2[-8:], T2[15:25].swapcase()]:
        assert found(api, "nodes", q, "address") == found(api, "rewards", q, "address") == [T2], q
        assert found(api, "jobs", q, "id") == [1], q
        assert api.every("/v1/ledger", q=q) == entries, q


def test_a_clients_address_finds_its_jobs_and_entries(api):
    for q in (CLIENT.lower(), CLIENT[4:14].upper()):
        assert found(api, "jobs", q, "id") == [3, 2, 1]
        assert api.every("/v1/ledger", q=q) == api.every("/v1/ledger", address=CLIENT) != []
        assert found(api, "nodes", q, "address") == []


def test_a_transaction_is_found_by_its_hash_or_its_start(api):
    transaction = api.get("/v1/jobs/2")["posted"]["transaction"]
    entries = api.every("/v1/ledger", transaction=f" {transaction[2:].upper()} ")
    assert [entry["kind"] for entry in entries] == ["JobPosted"]
    for q in spellings(transaction):
        assert api.every("/v1/ledger", q=q) == entries, q
        assert found(api, "jobs", q, "id") == [2], q


def test_a_job_is_found_by_its_number_or_name(api):
    for q in ("2", "#2", " Job 2 ", "\uff12"):
        assert found(api, "jobs", q, "id") == [2], q
        assert api.every("/v1/ledger", q=q) == api.every("/v1/ledger", job=2), q
    assert found(api, "jobs", "WAIT", "id") == [2]
    assert found(api, "nodes", "#2", "address") == [ADDRESS["validator"]]
    assert api.every("/v1/rewards", q="#1") == api.every("/v1/rewards", job=1)


def test_several_terms_page_together_and_obey_the_other_filters(api):
    both = {T2, ADDRESS["s1"]}
    entries = [each for each in api.every("/v1/ledger") if both & set(each["addresses"])]
    q = ", ".join(both)
    assert api.every("/v1/ledger", q=q, limit=3) == entries
    assert api.every("/v1/ledger", q=q, limit=3, order="asc") == entries[::-1]
    assert api.every("/v1/ledger", q=q, address=T2) == api.every("/v1/ledger", address=T2)
    assert [node["address"] for node in api.every("/v1/nodes", q=q, role="trainer")] == [T2]


@pytest.mark.parametrize(
    "q", ["0x", "no such thing", "0x" + "f" * 40, "f" * 65, "9" * 30, "%", "0"]
)
def test_what_names_nothing_finds_nothing(api, q):
    for route in ("nodes", "jobs", "rewards", "ledger"):
        assert api.every(f"/v1/{route}", q=q) == []


def test_an_exact_filter_takes_stray_spaces(api):
    assert api.get(f"/v1/nodes/ {T2.lower()} ")["address"] == T2
    assert api.every("/v1/rewards", address=f"{T2} ") == api.every("/v1/rewards", address=T2)
