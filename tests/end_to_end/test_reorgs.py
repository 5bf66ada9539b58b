"""Reorgs that go deeper than the confirmations, which with play money are none."""

import pytest

from tdml.chain.connection import Connection
from tdml.chain.dev import dev_wallet
from tdml.core import TdmlError
from tdml_client import Client
from tests.chain.fixtures import eventually
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import QuickNetwork

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


class AnvilNetwork(QuickNetwork):
    on_anvil = True


@pytest.mark.parametrize("rival_first", [False, True])
def test_a_job_whose_posting_is_undone_in_mid_round_is_posted_again_and_completes(rival_first):
    def job(seed):
        return small_job(pipelines=1, stages=2, seed=seed, audit_rate=1)

    def assert_sound(result):
        assert result.status == "completed" and not result.slashed
        verdicts = [set(each.verdicts.values()) for each in result.rounds]
        assert verdicts == [{"accepted"}] * 2
        return result.digest

    with AnvilNetwork(servers=1, trainers=2) as network, network.client() as client:
        chain, run = Connection(network.rpc_url), client.submit(job(0))
        eventually(lambda: run._job.history, 120)
        depth = chain.head().number - run._job.posted.block + 1
        chain.request("anvil_reorg", [depth, []])
        eventually(lambda: 1 not in client._session.watch.ledger.jobs)
        if rival_first:
            with Client(network.rpc_url, network.contract, dev_wallet(2)) as rival:
                other = rival.submit(job(1))
                assert other.id == 1
                with pytest.raises(TdmlError, match="job 1 is now job 2"):
                    run.wait(120)
                assert_sound(other.wait(120))
            run = client.attach(2)
        assert assert_sound(run.wait(120)) == client.submit(job(0)).wait(120).digest
