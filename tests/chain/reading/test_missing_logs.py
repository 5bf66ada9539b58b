import contextlib
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.errors import MissingLogsError
from tdml.chain.reading.client_watch import ClientWatch
from tdml.chain.reading.daemon_watch import DaemonWatch
from tdml.chain.reading.job_logs import read_job
from tdml.chain.watch import Watch
from tdml.core import digest_of, encode
from tdml.protocol.metadata import Hardware, Listing
from tdml.protocol.terms import Role
from tdml_node.api.indexer import Indexer
from tdml_node.api.store import EventStore
from tdml_node.runtime.volunteering import volunteering_call
from tests.chain.anvil import running_anvil
from tests.chain.fixtures import eventually
from tests.chain.missing_logs import LossyNode, Network
from tests.chain.proxy import error
from tests.contracts.world import make_terms

CAUSE = "pruned old logs, or lags"
STRANGER = "0x" + "11" * 20
both_versions = pytest.mark.parametrize("version", [1, 2])
both_answers = pytest.mark.parametrize("refuses", [False, True], ids=["silent", "refusing"])


@pytest.fixture(scope="module")
def networks():
    with running_anvil("--accounts", "1") as url:
        yield {version: Network(Connection(url), version) for version in (1, 2)}


@pytest.fixture
def version():
    return 2


@pytest.fixture
def network(networks, version):
    connection = networks[version].connection
    snapshot = connection.request("evm_snapshot")
    yield networks[version].anew()
    connection.request("evm_revert", [snapshot])


@pytest.fixture
def node(network, monkeypatch):
    monkeypatch.setattr("tdml.chain.reading.holes.FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("tdml.chain.reading.holes.TRIES", 3)
    with LossyNode(network.connection.url) as node:
        yield node


def watch_through(url, network, kind=Watch, *more):
    connection = Connection(url)
    return kind(connection, network.through(connection), 0, *more)


def whole(network):
    return watch_through(network.connection.url, network).read()


@contextlib.contextmanager
def indexing(url, network, folder):
    with contextlib.closing(EventStore(folder)) as store:
        indexer = Indexer(Connection(url), network.contracts.address, store, 0)
        indexer.start()
        try:
            yield indexer
        finally:
            indexer.stop()


def give_only_the_registrys_logs(network, node):
    logs, registry = node.faults["eth_getLogs"], network.contracts.registry.lower()
    node.faults["eth_getLogs"] = lambda *call: {
        "result": [log for log in logs(*call)["result"] if log["address"] == registry]
    }


def force_ether(network):
    """By a contract that destroys itself."""
    registry = bytes.fromhex(network.contracts.registry[2:])
    network.contracts.sender.send(None, b"\x73" + registry + b"\xff", 7)


def post_unaccepted(network):
    terms = make_terms(validator=network.owner)
    return network.contracts.post(terms, terms.min_budget)[0]


def nodes_of(ledger):
    """State does not name a registration's transaction."""
    nodes = ledger.nodes.values()
    return [replace(node, registered=replace(node.registered, transaction="")) for node in nodes]


@both_versions
@pytest.mark.parametrize("where", ["start", "refused start", "middle", "tail"])
def test_a_lasting_hole_is_named_and_never_saved(network, node, where, tmp_path):
    start = network.height
    network.join()
    middle = network.height
    network.post()
    network.join()
    lost = {"middle": [middle], "tail": [network.height]}.get(where, range(start + 1))
    node.lacks, node.refuses = lost.__contains__, where == "refused start"
    with pytest.raises(MissingLogsError, match=CAUSE):
        watch_through(node.url, network, Watch, tmp_path).read()

    node.lacks = lambda block: False
    ledger = watch_through(node.url, network, Watch, tmp_path).read()
    assert (len(ledger.nodes), ledger.nodes, ledger.jobs) == (3, *_contents(whole(network)))


def _contents(ledger):
    return ledger.nodes, ledger.jobs


@both_versions
def test_nothing_past_a_hole_is_taken_in_until_it_heals(network, node):
    number = network.post()
    with watch_through(node.url, network) as watch:
        node.lacks = (network.height + 1).__eq__
        network.contracts.cancel(number)
        assert CAUSE in watch.wait(lambda: watch.problem, 20)
        joined = network.join().sender.address
        registration = hex(network.height)
        assert watch.wait(lambda: sum(e["blockNumber"] == registration for e in node.given) > 3, 20)
        assert joined not in watch.ledger.nodes

        node.lacks = lambda block: False
        watch.catch_up()
        assert (watch.hole, *_contents(watch.ledger)) == (None, *_contents(whole(network)))


@pytest.mark.parametrize("version", [1])
def test_logs_that_were_taken_on_trust_are_not_saved(network, node, tmp_path, monkeypatch):
    monkeypatch.setattr("tdml.chain.reading.checked_follower._UNCOMPARED_LOGS_SECONDS", 1000)
    number, logs = post_unaccepted(network), node.faults["eth_getLogs"]
    with watch_through(node.url, network, Watch, tmp_path) as watch:
        give_only_the_registrys_logs(network, node)
        watch.catch_up(network.contracts.accept(number).block)
    with pytest.raises(MissingLogsError):
        watch_through(node.url, network, Watch, tmp_path).read()

    node.faults["eth_getLogs"] = logs
    assert watch_through(node.url, network, Watch, tmp_path).read().jobs[number].accepted


@pytest.mark.parametrize("version", [1])
def test_logs_that_were_taken_on_trust_are_compared_though_no_block_follows(
    network, node, monkeypatch
):
    after = "tdml.chain.reading.checked_follower._UNCOMPARED_LOGS_SECONDS"
    monkeypatch.setattr(after, 1000)
    number = post_unaccepted(network)
    with watch_through(node.url, network) as watch:
        give_only_the_registrys_logs(network, node)
        watch.catch_up(network.contracts.accept(number).block)
        monkeypatch.setattr(after, 0)
        assert CAUSE in (watch.wait(lambda: watch.problem, 20) or "")


@pytest.mark.parametrize("version", [1])
def test_a_hole_in_an_answer_that_looks_whole_outlives_no_restart_of_the_index(
    network, node, tmp_path, monkeypatch
):
    monkeypatch.setattr("tdml.chain.reading.checked_follower._UNCOMPARED_LOGS_SECONDS", 1000)
    number, logs = post_unaccepted(network), node.faults["eth_getLogs"]
    with indexing(node.url, network, tmp_path) as indexer:
        eventually(lambda: indexer.caught_up)
        give_only_the_registrys_logs(network, node)
        block = network.contracts.accept(number).block
        eventually(lambda: indexer.attend() or indexer.problem or indexer.read_model.block >= block)

    node.faults["eth_getLogs"] = logs
    with indexing(node.url, network, tmp_path) as indexer:
        eventually(lambda: indexer.caught_up)
        assert indexer.read_model.jobs[number].accepted


@both_versions
def test_another_url_gives_what_the_first_has_pruned(network, node):
    node.prune(network.height)
    ledger = watch_through([node.url, network.connection.url], network).read()
    assert list(ledger.nodes) == [network.owner]


def test_the_index_waits_behind_a_hole_and_then_catches_up(network, node, tmp_path):
    number = network.post()
    node.lacks = network.height.__eq__
    with indexing(node.url, network, tmp_path) as indexer:
        assert CAUSE in eventually(lambda: indexer.problem)
        assert not indexer.read_model.jobs
        node.lacks = lambda block: False
        assert eventually(lambda: indexer.attend() or indexer.read_model.jobs.get(number)).accepted


@pytest.mark.parametrize("version", [1])
def test_ether_that_is_forced_on_the_registry_is_no_hole(network, node):
    force_ether(network)
    network.join()
    assert network.connection.balance(network.contracts.registry) % 10 == 7
    assert len(watch_through(node.url, network).read().nodes) == 2


@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize("saved", [False, True], ids=["fresh", "restart"])
def test_forced_ether_is_no_hole_without_old_state(network, node, saved, tmp_path, monkeypatch):
    """Nor on a quiet chain, at a provider that gives logs only by address."""
    monkeypatch.setattr("tdml.chain.v1.tally._RECENT_STATE_BLOCKS", 2)
    monkeypatch.setattr("tdml.chain.v1.tally._SAMPLED_BLOCKS", 2)
    force_ether(network)
    if saved:
        watch_through(node.url, network, Watch, tmp_path).read()
    network.mine(5)
    oldest, logs = network.height - 2, node.faults["eth_getLogs"]
    node.faults["eth_getBalance"] = lambda params, forward: (
        forward() if int(params[1], 16) >= oldest else error("missing trie node")
    )
    node.faults["eth_getLogs"] = lambda params, forward: (
        logs(params, forward) if params[0]["address"] else error("specify an address")
    )
    assert list(watch_through(node.url, network, Watch, tmp_path).read().nodes) == [network.owner]


@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize("litter", ["jobs", "validators", "gifts"])
def test_what_strangers_leave_on_the_chain_adds_no_calls(network, node, litter, monkeypatch):
    monkeypatch.setattr("tdml.chain.v1.tally._MOST_OF_STRANGERS", 1, raising=False)
    add = {
        "jobs": lambda: post_unaccepted(network),
        "validators": lambda: network.join(Role.VALIDATOR),
        "gifts": lambda: force_ether(network),
    }[litter]

    def calls_after(more):
        for _ in range(more):
            add()
        network.mine(2)
        node.methods.clear()
        watch_through(node.url, network).read()
        return len(node.methods)

    few = calls_after(1)
    assert calls_after(4) <= few + 2  # A bisection over more blocks may take a step or two more.


def test_a_block_with_more_logs_than_the_provider_gives_is_read_from_its_receipts(network, node):
    number = network.post()
    crowded, logs = hex(network.height), node.faults["eth_getLogs"]
    network.join()

    def limited(params, forward):
        answer = logs(params, forward)
        too_many = any(log["blockNumber"] == crowded for log in answer["result"])
        return error("query returned more than 10000 results", -32005) if too_many else answer

    node.faults["eth_getLogs"] = limited
    truth = whole(network)
    assert _contents(watch_through(node.url, network).read()) == _contents(truth)
    assert read_job(network.through(Connection(node.url)), number) == truth.jobs[number]


def test_a_node_with_only_the_newest_state_can_be_checked(network, node):
    network.post()
    network.mine(2)
    newest = ("latest", hex(network.height))
    node.faults["eth_call"] = lambda params, forward: (
        forward() if params[1] in newest else error("missing trie node")
    )
    connection = Connection(node.url)
    assert Watch(connection, network.through(connection), 2).read().jobs[1].accepted
    node.lacks = (network.height - 2).__eq__
    with pytest.raises(MissingLogsError):
        Watch(connection, network.through(connection), 2).read()


@both_versions
def test_one_job_is_read_without_other_jobs_or_earlier_blocks(network, node):
    network.post()
    before = network.height
    number, _ = network.post(), network.post()
    network.contracts.cancel(number)
    network.mine(300)
    node.prune(before, refuses=True)
    contracts = network.through(Connection(node.url))

    assert read_job(contracts, number) == whole(network).jobs[number]
    assert {int(log["topics"][1], 16) for log in node.given} == {number}
    assert min(int(query["fromBlock"], 16) for query in node.queries) == before + 1
    assert max(int(query["toBlock"], 16) for query in node.queries) < network.height
    assert read_job(contracts, 9) is None
    with pytest.raises(MissingLogsError, match=CAUSE):
        read_job(contracts, 1)


@both_versions
def test_a_job_whose_last_event_is_missing_is_not_shown(network, node):
    number = network.post()
    node.lacks = network.height.__eq__
    with pytest.raises(MissingLogsError, match=f"job {number}"):
        read_job(network.through(Connection(node.url)), number)


@both_answers
def test_a_client_starts_from_state_and_reads_only_the_jobs_that_it_asks_for(
    network, node, refuses
):
    contracts, pruned = network.contracts, network.post()
    trainer = network.join(listing=b"\xef" * 4096)
    network.join(Role.SERVER).register(Role.SERVER, b"")
    contracts.volunteer([digest_of(b"pool")])
    contracts.admit(STRANGER)
    contracts.revoke(trainer.sender.address)
    node.prune(network.height, refuses=refuses)
    asked, other = network.post(), network.post()

    with watch_through(node.url, network, ClientWatch) as watch:
        assert not node.queries
        for number in (pruned, asked, other):
            trainer.apply(number)
        later = network.post()
        watch.catch_up()
        watch.include(asked)
        with pytest.raises(MissingLogsError, match=f"job {pruned}"):
            watch.include(pruned)
        contracts.cancel(asked)
        contracts.cancel(other)
        watch.catch_up()
        ledger, truth = watch.ledger, whole(network)

    assert ledger.jobs == {number: truth.jobs[number] for number in (asked, later)}
    assert ledger.unread == {pruned: False, other: True}
    assert nodes_of(ledger) == nodes_of(truth)
    assert (ledger.admitted, ledger.revoked) == (truth.admitted, truth.revoked)


def test_a_client_keeps_its_jobs_when_its_first_block_is_reorganised(network, node):
    number = network.post()
    network.mine(2)
    with watch_through(node.url, network, ClientWatch) as watch:
        watch.include(number)
        network.connection.request("anvil_rollback", [2])
        for text in "abc":
            network.contracts.announce(number, text)
        watch.catch_up()
        assert watch.ledger.jobs == whole(network).jobs


@both_answers
def test_a_fresh_daemon_starts_behind_a_pruned_node(network, node, refuses, tmp_path, caplog):
    pruned = network.post()
    node.prune(network.height, refuses=refuses)
    running = network.post()
    with pytest.raises(MissingLogsError, match=f"has a part in job {pruned}"):
        watch_through(node.url, network, DaemonWatch, None, network.owner).read()

    for _ in range(2):  # The second start goes on from the file.
        ledger = watch_through(node.url, network, DaemonWatch, tmp_path, STRANGER).read()
        truth = whole(network)
        assert (ledger.jobs, nodes_of(ledger)) == ({running: truth.jobs[running]}, nodes_of(truth))
        network.join().apply(running)
    assert caplog.text.count(f"cannot read the unsettled jobs {pruned},") == 1


def test_a_daemon_that_was_away_for_too_long_keeps_the_jobs_that_lost_nothing(
    network, node, tmp_path
):
    number = network.post()
    watch_through(node.url, network, DaemonWatch, tmp_path, network.owner).read()
    trainer = network.join()
    node.prune(network.height)
    trainer.apply(number)
    ledger = watch_through(node.url, network, DaemonWatch, tmp_path, network.owner).read()
    truth = whole(network)
    assert (ledger.jobs, nodes_of(ledger)) == (truth.jobs, nodes_of(truth))


def test_a_node_that_only_lags_costs_a_daemon_none_of_its_saved_jobs(network, node, tmp_path):
    number = network.post()
    watch_through(node.url, network, DaemonWatch, tmp_path, STRANGER).read()
    network.join().apply(number)
    node.lacks = network.height.__eq__
    with pytest.raises(MissingLogsError, match=CAUSE):
        watch_through(node.url, network, DaemonWatch, tmp_path, STRANGER).read()

    node.lacks = lambda block: False
    ledger = watch_through(node.url, network, DaemonWatch, tmp_path, STRANGER).read()
    assert (ledger.baseline_block, *_contents(ledger)) == (None, *_contents(whole(network)))


def test_a_restarted_daemon_outlives_a_reorg_of_its_start_from_state(network, node, tmp_path):
    watch_through(node.url, network, DaemonWatch, tmp_path, STRANGER).read()
    network.join()
    node.prune(network.height)
    network.mine(1)
    watch_through(node.url, network, DaemonWatch, tmp_path, STRANGER).read()
    with watch_through(node.url, network, DaemonWatch, tmp_path, STRANGER) as watch:
        network.connection.request("anvil_rollback", [1])
        joined = network.join().sender.address
        assert watch.wait(lambda: joined in watch.ledger.nodes, 20)
        assert nodes_of(watch.ledger) == nodes_of(whole(network))


def test_a_reader_of_all_logs_never_takes_a_start_from_state_for_them(network, node, tmp_path):
    number = network.post()
    node.prune(network.height)
    watch_through(node.url, network, DaemonWatch, tmp_path, STRANGER).read()
    assert number in watch_through(network.connection.url, network, Watch, tmp_path).read().jobs
    assert watch_through(node.url, network, DaemonWatch, tmp_path, STRANGER).read().unread


def test_a_validator_sits_on_no_panels_while_it_cannot_read_a_job_that_may_be_appealed(
    network, node
):
    listing = Listing(b"", Hardware("cpu", 2**30, 1, 1), execution_versions=(2,), portable=True)
    judge = network.join(Role.VALIDATOR, encode(listing))
    network.contracts.admit(address := judge.sender.address)
    early, late = network.post(), post_unaccepted(network)
    node.prune(network.height)
    settings = SimpleNamespace(role=Role.VALIDATOR, panels=True)

    with watch_through(node.url, network, DaemonWatch, None, address) as watch:

        def is_listed_after(act, number):
            act(number)
            watch.catch_up()
            if call := volunteering_call(settings, judge, watch.ledger, address):
                watch.catch_up(call().block)
            return bool(watch.ledger.nodes[address].pools)

        assert not is_listed_after(network.join().apply, early)
        assert is_listed_after(network.contracts.cancel, early)  # Anyone can post the other.
        assert not is_listed_after(network.contracts.accept, late)
        assert is_listed_after(network.contracts.cancel, late)


def test_an_estimate_does_without_jobs_that_take_too_many_calls(network, node, monkeypatch):
    monkeypatch.setattr("tdml.chain.reading.client_watch.is_recalled", lambda *_: True)
    monkeypatch.setattr("tdml.chain.reading.client_watch._RECALLING_CALLS", 4)
    long, logs = network.post(), node.faults["eth_getLogs"]
    network.mine(200)
    network.contracts.cancel(long)
    short = network.post()
    node.faults["eth_getLogs"] = lambda params, forward: (
        logs(params, forward)
        if int(params[0]["toBlock"], 16) - int(params[0]["fromBlock"], 16) < 4
        else error("eth_getLogs is limited to a 4 range")
    )
    with watch_through(node.url, network, ClientWatch) as watch:
        watch.include_recent()
        assert list(watch.ledger.jobs) == [short]
        assert len(node.queries) < 30
        watch.include(long)
        assert watch.ledger.jobs == whole(network).jobs


@both_versions
@pytest.mark.parametrize("offset", [10**6, -20], ids=["shorter", "longer"])
@pytest.mark.parametrize("headers_say", [True, False], ids=["arbitrum", "unlabelled"])
def test_the_first_block_is_found_where_contracts_count_another_chains(
    network, node, offset, headers_say
):
    network.mine(25)
    young = Network(network.connection, network.contracts.version)
    network.connection.request("evm_increaseTime", [12])
    number, first = young.post(), young.contracts.first_block
    function = young.contracts.deployment.artifacts.function

    def call(params, forward):
        """What the contracts took from `block.number`: each is the last word of its answer."""
        answer, selector = forward(), bytes.fromhex(params[0]["data"][2:10])
        getter = "firstBlock" if young.contracts.version == 1 else "outlines"
        if selector != function(getter).selector or not int(answer["result"][-64:], 16):
            return answer
        word = int(answer["result"][-64:], 16) + offset
        return answer | {"result": f"{answer['result'][:-64]}{word:064x}"}

    def header(params, forward):
        found = (answer := forward())["result"]
        parent = hex(max(0, int(found["number"], 16) + offset))
        return answer | {"result": found | {"l1BlockNumber": parent}}

    node.faults["eth_call"] = call
    if headers_say:
        node.faults |= {"eth_getBlockByNumber": header, "eth_getCode": lambda *_: error("no state")}
    contracts = Contracts(Connection(node.url), young.contracts.address)
    assert contracts.first_block == first
    assert read_job(contracts, number) == whole(young).jobs[number]
