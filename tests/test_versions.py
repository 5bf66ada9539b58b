"""A job of one execution version can never be read as a job of another."""

import json
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from msgspec import structs

from tdml.core import FormatError, decode, digest_of, encode
from tdml.core.blobs import MemoryBlobs
from tdml.graph.ir import Column, Program, StateTensor
from tdml.modes import mode_of
from tdml.privacy.plan import Privacy
from tdml.proof.trace import Delivery, Leaf
from tdml.protocol.metadata import Hardware, Listing, Notice
from tdml.protocol.terms import Terms
from tdml.scheduling.validation import validate_spec
from tdml.training.data import Shard
from tdml.training.recipe import ParameterGroup, Recipe
from tdml.training.spec import JobSpec
from tdml.training.updates import Update
from tdml_client.preparation import Target, prepare
from tdml_client.terms import terms_of
from tests.end_to_end.jobs import small_job
from tests.judging.arenas import arena, played
from tests.saved import golden
from tests.training.harness import NUMERICS

A, B, C = (digest_of(each) for each in (b"a", b"b", b"c"))


LATER_RECIPE = {
    "micro_weights": "equal",
    "arithmetic": "portable",
    "audit": "rounds",
    "first_step": 1,
    "scores_all": True,
    "full_rounds": True,
    "carry_state": True,
    "reset_optimizer": True,
    "state_interval": 4,
    "steps": 7,
    "steps_per_epoch": 8,
    "single_row_batches": True,
    "batch_shares": 2,
    "privacy": Privacy(3.0, 1e-5, 1.0),
}


def prepared(version, **settings):
    target = Target(2, execution_version=version)
    return prepare(small_job(pipelines=2, **settings), target, lambda _: MemoryBlobs())


def test_every_stored_version_1_job_is_read_and_written_again_in_its_own_layout():
    cases, blobs = golden.read_inputs(Path(__file__).parent / "saved" / "execution-1")
    by_digest, modes = {digest_of(blob): blob for blob in blobs}, set()
    for case in cases.values():
        spec = decode(stored := by_digest[case["spec"]], JobSpec)
        assert (spec.execution_version, decode(encode(spec), JobSpec)) == (1, spec)
        bodies = (json.loads(each)["body"] for each in (stored, encode(spec)))
        was, now = ({"mode": "local-steps"} | body for body in bodies)
        assert was.keys() == now.keys()
        assert all(was.get(name) == now.get(name) for name in ("mode", "sharing", "results"))
        assert encode(decode(notice := case["notice"].encode(), Notice)) == notice
        modes.add(spec.mode)
    assert modes == {"local-steps", "gradient", "federated", "predict", "evaluate"}


@pytest.mark.parametrize("version", [1, 2])
def test_the_envelope_tells_a_reader_of_format_1_which_jobs_are_not_for_it(version):
    job = prepared(version, mode="gradient")
    for record in (job.spec, job.notice):
        assert json.loads(encode(record))["version"] == version
        assert encode(decode(encode(record), type(record))) == encode(record)


def test_a_later_job_cannot_hide_under_format_1_nor_an_old_one_under_format_2():
    """An old trainer would pass over the field, compute other bits, and be slashed for them."""
    new, old = prepared(2), prepared(1)
    update = Update({}, log=A)
    for record in (new.notice, new.spec, update, Delivery(NUMERICS, (), update)):
        with pytest.raises(FormatError, match="Not a valid"):
            decode(encode(record).replace(b'"version":2', b'"version":1', 1), type(record))
    with pytest.raises(FormatError, match="not those of version 2"):
        decode(encode(old.notice).replace(b'"version":1', b'"version":2', 1), Notice)


def test_all_that_decides_arithmetic_or_money_refuses_unknown_fields():
    def structs_in(node, seen):
        if id(node) not in seen and isinstance(node, msgspec.Struct | tuple):
            seen.add(id(node))
            yield from [node] * isinstance(node, msgspec.inspect.StructType)
            for child in (
                node
                if isinstance(node, tuple)
                else [*map(node.__getattribute__, node.__struct_fields__)]
            ):
                yield from structs_in(child, seen)

    found = list(
        structs_in(msgspec.inspect.multi_type_info([JobSpec, Notice, Terms, Delivery]), set())
    )
    assert {"Recipe", "Node", "Update"} <= {each.cls.__name__ for each in found}
    assert [each.cls for each in found if not each.forbid_unknown_fields] == []


def test_a_listing_stays_readable_by_old_clients_and_an_old_one_means_version_1():
    old = Listing(b"", Hardware("cpu", 1, 1, 1.0))
    assert decode(encode(old), Listing).execution_versions == (1,)
    assert json.loads(encode(structs.replace(old, execution_versions=(1, 2))))["version"] == 1


def test_version_1_numbers_an_updates_named_fields_and_version_2_keeps_them():
    named = Update({0: A}, optimizer_state={0: B}, log=C)
    old, new = (prepared(version, mode="gradient").spec for version in (1, 2))
    count = len(old.parts)
    assert named.as_committed(old) == Update({0: A, count: B, 2 * count: C})
    assert named.as_committed(old).by_name(old) == named == named.as_committed(new)


@pytest.mark.parametrize("version", [1, 2])
def test_a_seat_cannot_hand_in_what_a_panel_of_the_jobs_version_could_not_read(version):
    attempt = played(arena())
    seat = attempt.seat(0)
    honest = attempt.deliveries[seat.address]
    bound = structs.replace(honest, update=Update(honest.update.parts))
    honest = structs.replace(bound, leaves=tuple(Leaf(leaf.state) for leaf in bound.leaves))
    named = structs.replace(honest, update=structs.replace(honest.update, log=A))
    spec = structs.replace(attempt.context.spec, execution_version=version)
    for delivery, taken in ((honest, True), (named, version > 1), (bound, version > 1)):
        attempt.amend(commitments={seat.address: attempt.sign(seat, delivery)})
        assert replace(attempt.context, spec=spec).has_committed_to(seat, delivery) == taken


def test_a_later_execution_version_is_never_judged_by_todays_rules():
    later = decode(encode(structs.replace(prepared(2).spec, execution_version=3)), JobSpec)
    with pytest.raises(FormatError, match="execution version 3"):
        mode_of(later)


def test_format_1_holds_no_setting_that_a_version_1_node_would_pass_over():
    """Before listing a new field here, have a version 1 job that sets it refused."""
    known = {
        Recipe: "optimizer groups batch_size rounds steps_per_round segments micro_batches "
        "lr_schedule warmup_steps clip_norm compression seed " + " ".join(LATER_RECIPE),
        Program: "train eval tensors columns target coupled",
        StateTensor: "name spec role keys merge",
        ParameterGroup: "names lr settings rates optimizer",
        Notice: "name stages memory_bytes replay audit_rate aggregator top_k outer_momentum "
        "dataset execution_version patience work gas_price arithmetic audit service "
        "epsilon delta mode gradient extends",
        Column: "name spec lengths whole filler",
        Shard: "chunks batches lengths",
    }
    for kind, names in known.items():
        assert set(kind.__struct_fields__) == set(names.split())


def test_a_version_1_job_that_uses_anything_later_is_refused():
    old, new = prepared(1), prepared(2).spec
    spec, terms = old.spec, terms_of(small_job(), old)
    validate_spec(spec, terms, old.notice)
    spare = StateTensor("spare", spec.program.tensors[0].spec, "buffer", (), merge="best")
    merged = (*spec.program.tensors, spare)
    programs = [{"target": ""}, {"coupled": True}, {"tensors": merged}, {"eval": new.program.eval}]
    first, *others = spec.program.columns
    for later in ({"lengths": {0: 0}}, {"whole": True}, {"filler": 1}):
        programs.append({"columns": (structs.replace(first, **later), *others)})
    groups = tuple(structs.replace(group, optimizer="Adam") for group in spec.recipe.groups)
    for change in (
        {"recipe": structs.replace(spec.recipe, groups=groups)},
        {"recipe": structs.replace(spec.recipe, optimizer="Muon")},
        {"folds": tuple(structs.replace(fold, lengths=(1,)) for fold in spec.folds)},
        *({"recipe": structs.replace(spec.recipe, **{k: v})} for k, v in LATER_RECIPE.items()),
        *({"program": structs.replace(spec.program, **each)} for each in programs),
        {"config": {"drop_worse": True}},
    ):
        with pytest.raises(
            FormatError, match=r"its execution version lacks|optimizer state at another"
        ):
            validate_spec(structs.replace(spec, **change), terms, old.notice)


def test_a_notice_names_its_jobs_mode_truly_and_only_from_version_2_on():
    settings = {"mode": "gradient", "consistency": 3}
    old, new = (prepared(version, **settings) for version in (1, 2))
    assert (old.notice.mode, old.notice.gradient) == (None, None)
    assert (new.notice.mode, new.notice.gradient.max_staleness) == ("gradient", 3)
    terms = terms_of(small_job(**settings), new)
    validate_spec(new.spec, terms, new.notice)
    synchronous = structs.replace(new.notice.gradient, synchronous=True)
    for lie in ({"mode": "predict"}, {"mode": None}, {"gradient": synchronous}):
        with pytest.raises(FormatError, match="another mode than its notice"):
            validate_spec(new.spec, terms, structs.replace(new.notice, **lie))
    with pytest.raises(FormatError, match="its execution version lacks"):
        validate_spec(old.spec, terms, structs.replace(old.notice, mode="gradient"))
