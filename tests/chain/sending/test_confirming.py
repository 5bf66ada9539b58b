from types import SimpleNamespace

import pytest

from tdml.chain.errors import RevertError
from tdml.chain.sender import Sender
from tdml.chain.sending.confirming import send_confirmed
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


def test_a_dropped_call_that_the_contract_would_now_refuse_costs_no_gas(anvil):
    def catch_up(_):
        anvil.request("anvil_reorg", [1, []])
        Sender(anvil, rich_wallet(anvil)).send(counter.address, b"")

    counter = Counter(anvil)
    sender, held = counter.sender, anvil.balance(counter.sender.address)
    with pytest.raises(RevertError):
        watch = SimpleNamespace(catch_up=catch_up)
        send_confirmed(watch, sender, lambda: sender.send(counter.address, b"only if first"))
    assert anvil.balance(sender.address) == held
