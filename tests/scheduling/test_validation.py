import pytest
from msgspec.structs import replace

from tdml.core import FormatError, TdmlError
from tdml.scheduling.validation import validate_spec
from tdml.training.data import Shard
from tests.judging.arenas import arena, three_stages
from tests.scheduling.postings import terms_for


def vet(where, change=lambda spec: spec, memory_bytes=2**30):
    terms = terms_for(pipelines=len(where.pipelines))
    validate_spec(change(where.spec), terms, where.notice, memory_bytes)


def recipe(**changes):
    return lambda spec: replace(spec, recipe=replace(spec.recipe, **changes))


def too_few_rates(spec):
    return recipe(groups=(replace(spec.recipe.groups[0], rates=(0.1,)),))(spec)


def test_what_the_client_prepares_passes():
    vet(arena())
    vet(three_stages())


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (
            lambda spec: replace(spec, program=replace(spec.program, train=None)),
            "graphs that do not suit its mode",
        ),
        (recipe(optimizer="LBFGS"), "unknown optimizer"),
        (recipe(compression="zip"), "zip"),
        (recipe(rounds=3), "number of rounds"),
        (recipe(segments=5), "more segments than steps"),
        (lambda spec: replace(spec, execution_version=1), "another execution version than its"),
        (lambda spec: replace(spec, execution_version=3), "execution version 3. Upgrade"),
        (lambda spec: replace(spec, mode="os:system"), "'os:system', is unknown here"),
        (lambda spec: replace(spec, config={"keep": True}), "unknown field `keep`"),
        (lambda spec: replace(spec, mode="gradient"), "settings that do not suit its mode"),
        (lambda spec: replace(spec, mode="federated"), "rows that do not suit its notice"),
        (too_few_rates, "lacks a rate"),
        (lambda spec: replace(spec, shards=spec.shards * 2), "number of shards"),
        (lambda spec: replace(spec, folds=()), "no validation set"),
        (lambda spec: replace(spec, parts=spec.parts[1:]), "parts that do not follow"),
        (lambda spec: replace(spec, eval_blocks=spec.eval_blocks[1:]), "blocks that its graph"),
    ],
)
def test_an_inconsistent_job_is_refused_with_its_flaw(change, why):
    with pytest.raises(TdmlError, match=why):
        vet(three_stages(), change)


def test_an_unknown_aggregator_is_refused():
    with pytest.raises(FormatError, match="unknown aggregator"):
        vet(arena(aggregator="mode"))


def test_memory_is_measured_and_not_taken_on_the_jobs_word():
    def modest(spec):
        blocks = tuple(replace(b, activation_bytes=0, working_bytes=0) for b in spec.blocks)
        shards = tuple(Shard((replace(s.chunks[0], rows=2**20),)) for s in spec.shards)
        return replace(recipe(batch_size=2**20)(spec), blocks=blocks, shards=shards)

    with pytest.raises(FormatError, match="Raise micro_batches"):
        vet(arena(), modest, memory_bytes=2**20)


def test_flops_are_measured_and_not_taken_on_the_jobs_word():
    def modest(spec):
        return replace(spec, blocks=tuple(replace(b, flops=b.flops // 2) for b in spec.blocks))

    with pytest.raises(FormatError, match="fewer FLOPs"):
        vet(arena(), modest)
