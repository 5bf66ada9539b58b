from types import SimpleNamespace

import pytest

from tdml.chain.confirming import send_confirmed
from tdml.chain.sender import Sender
from tests.chain.counter import Counter, counts, rich_wallet


@pytest.mark.parametrize("first", ["nothing", "another's call", "another call with its nonce"])
def test_a_call_that_a_reorg_drops_lands_once_and_gives_its_new_logs(anvil, first):
    def catch_up(block):
        if not awaited:
            anvil.request("anvil_reorg", [1, []])
            if first == "another's call":
                Sender(anvil, rich_wallet(anvil)).send(counter.address, b"")
            elif first != "nothing":
                Sender(anvil, counter.sender._wallet).send(counter.sender.address, b"")
        awaited.append(block)

    counter, awaited = Counter(anvil), []
    receipt = send_confirmed(SimpleNamespace(catch_up=catch_up), counter.sender, counter.add)
    assert counts(receipt.logs) == [counter.count()] == [1 + (first == "another's call")]
    assert awaited[0] < awaited[-1] == receipt.block
