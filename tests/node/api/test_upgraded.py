from tests.contracts.world import ADDRESS


def new(api, path, **params):
    return api.get(path, contract=api.world.reader.address, **params)


def test_an_upgrade_is_noticed_and_a_number_means_the_job_of_the_address_given(upgraded):
    assert [each["version"] for each in upgraded.health()["deployments"]] == [1, 2]
    old, later = upgraded.get("/v1/jobs/1"), new(upgraded, "/v1/jobs/1")
    assert (old["name"], old["contract"]) == ("old", upgraded.world.old.address)
    assert (later["name"], later["contracts_version"]) == ("new", 2)
    assert sum(upgraded.get("/v1/overview")["jobs"].values()) == 2
    refused = upgraded.http.get("/v1/jobs", params={"contract": ADDRESS["client"]})
    assert refused.status_code == 404 and old["contract"] in refused.json()["detail"]


def test_a_node_shows_its_funds_in_both_registries(upgraded):
    world = upgraded.world
    for node in upgraded.every("/v1/nodes"):
        both = zip(
            *(each.funds(node["address"]) for each in (world.old, world.reader)), strict=True
        )
        assert [int(node[name]) for name in ("stake", "locked", "balance")] == list(map(sum, both))


def test_a_nodes_money_is_the_sum_of_its_rewards_and_adds_up_to_the_totals(upgraded, late):
    for api in (upgraded, late):
        page, overview = api.get("/v1/nodes", limit=2), api.get("/v1/overview")
        nodes = api.every("/v1/nodes")
        for node in nodes:
            lines = new(api, "/v1/rewards", address=node["address"])["items"]
            assert int(node["pending"]) == sum(int(line["pending"]) for line in lines)
            paid = sum(int(line["paid"]) + int(line["compensation"]) for line in lines)
            assert node["earned"] == node["withdrawable"] == str(paid)
        for name in ("earned", "pending", "withdrawable", "staked", "slashed"):
            assert overview[name] == page["totals"][name] == str(sum(int(n[name]) for n in nodes))


def test_a_rollback_and_a_takeover_show_in_the_rounds(upgraded):
    rounds = new(upgraded, "/v1/jobs/1/rounds")["items"]
    assert [(r["round"], r["attempt"], r["status"], r["undone"]) for r in rounds] == [
        (1, 1, "advanced", True),
        (2, 1, "failed", True),
        (1, 2, "cut-short", False),
        (1, 3, "advanced", False),
    ]
    assert rounds[1]["rollback"] == {"round": 1, "seat": ADDRESS["t2"]}
    assert [each["loss"] for each in new(upgraded, "/v1/jobs/1/losses")["items"]] == [0.5]
    job = new(upgraded, "/v1/jobs/1")
    assert (job["validator"], job["taken_over"]) == (ADDRESS["standby"], rounds[2]["closed"])


def test_money_from_bonds_is_shown_apart_from_the_budget(upgraded):
    job, lines = new(upgraded, "/v1/jobs/1"), new(upgraded, "/v1/rewards")["items"]
    assert sum(int(line["paid"]) for line in lines) + int(job["refund"]) == int(job["budget"])
    from_bonds = {n["address"]: n["compensation"] for n in lines if n["compensation"] != "0"}
    assert from_bonds == job["compensation"] and {ADDRESS["t0"], ADDRESS["p0"]} < set(from_bonds)
    for line in lines:
        balance = upgraded.world.reader.funds(line["address"]).balance
        assert int(line["paid"]) + int(line["compensation"]) == balance
