from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.byzantine.arena import STAMP
from tdml.judging.combiner import Combination
from tdml.protocol.state import Challenge, EndReason, Outcome
from tdml.storage.folder import FolderStore
from tdml.storage.vault import Vault
from tdml.training.parts import Snapshot
from tdml_node.validator.provisional import ProvisionalModels, delete_provisional, make_durable
from tests.node.validator.test_deadlines import JUDGING

SEALED = replace(JUDGING.current, sealed=STAMP)
JOB = replace(JUDGING, current=SEALED)
NEXT = Combination((0,), "next")


@pytest.fixture
def offers():
    models = ProvisionalModels(lambda: None)
    models.offer(JOB.id, SEALED, ["ann"], NEXT)
    return models


def test_only_a_seat_that_delivered_has_the_offer(offers):
    assert offers.offered_to(JOB, "ann") == NEXT and offers.offered_to(JOB, "bob") is None


@pytest.mark.parametrize(
    "change",
    [
        {"current": None},
        {"current": replace(SEALED, sealed=None)},
        {"current": replace(SEALED, sealed=replace(STAMP, block=STAMP.block + 1))},
        {"current": replace(SEALED, challenges={"ann": Challenge((), 0, STAMP)})},
        {"current": replace(SEALED, equivocated={"ann": None})},
        {"stopping": EndReason.CANCELLED},
        {"resigned": {"ann": 0}},
        {"barred": frozenset({"ann"})},
    ],
)
def test_the_offer_lapses_with_its_attempt_and_for_a_seat_that_may_not_sit_again(offers, change):
    assert offers.offered_to(replace(JOB, **change), "ann") is None


def test_the_offer_is_withdrawn_only_if_the_final_model_differs(offers):
    assert offers.withdraw_unless(JOB.id, "next") is None and offers.offered_to(JOB, "ann")
    assert offers.withdraw_unless(JOB.id, "other") == "next" and not offers.offered_to(JOB, "ann")


def test_a_provisional_model_outlives_its_first_copy_once_it_is_made_durable(tmp_path):
    vault = Vault(FolderStore(tmp_path / "first"), bytes(32), FolderStore(tmp_path / "second"))
    draft = vault.without_copies().unsynced()
    weights, velocity = draft.put(b"weights"), draft.put(b"velocity")
    model = Snapshot((weights, vault.put(b"frozen")), {0: velocity}).write(draft)
    parts = [SimpleNamespace(mutable=True), SimpleNamespace(mutable=False)]
    make_durable(model, SimpleNamespace(parts=parts), vault)
    vault.store.delete_prefix()
    held = [bytes(vault.get(each)) for each in Snapshot.read(model, vault).digests]
    assert held == [b"weights", b"frozen", b"velocity"]


def test_deleting_a_provisional_model_spares_the_parts_of_every_other(tmp_path):
    vault = Vault(FolderStore(tmp_path), bytes(32))
    parts = frozen, old, shared, own = [vault.put(bytes([number])) for number in range(4)]
    first, earlier, final, provisional = (
        Snapshot(tuple(each)).write(vault) for each in ([frozen], [old], [shared], parts)
    )
    closed = replace(SEALED, outcome=Outcome(b"", earlier, "", True, None, {}, {}, STAMP))
    job = replace(JOB, terms=replace(JOB.terms, model=first), history=(closed,))
    for model in (provisional, earlier):
        delete_provisional(model, final, job, vault)
    assert own not in vault and provisional not in vault
    assert all(each in vault for each in (frozen, old, shared, first, earlier, final))
