import itertools

import pytest
from msgspec import structs

from tdml.core import digest_of
from tdml.proof.kept import drop_kept
from tdml.serving import replay
from tdml.serving.inference import ServedStage
from tdml.serving.replay import InconclusiveError
from tests.serving.replicas import Pipeline, columns, failure, nudged, packed, served, unknown_word


@pytest.fixture(autouse=True)
def nothing_loaded():
    drop_kept()


def judge(batch, lies=(), model=None):
    model = model or served()
    sample, payload = (replica := Pipeline(model)).answer(batch, lies=lies)
    return model.replayer().first_wrong(replica.claims(sample), payload)


@pytest.mark.parametrize("batch", [columns(1), columns(4), unknown_word()])
def test_honest_answers_and_honest_failures_replay(batch):
    assert judge(batch) is None


@pytest.mark.parametrize("lie", [nudged, failure])
@pytest.mark.parametrize("stage", [0, 1])
def test_the_stage_that_lies_is_found_with_its_own_input(stage, lie):
    wrong = judge(columns(), {stage: lie})
    answer = wrong.claim.signed.answer
    assert (answer.stage, answer.input) == (stage, digest_of(wrong.input))
    assert served().replayer().first_wrong([wrong.claim], wrong.input) == wrong
    assert served().replayer().input_bytes(answer) == len(wrong.input)


def test_an_output_where_the_graph_fails_is_wrong():
    made_up = served().stages(2)[0].run(0, 3, packed(columns()))
    assert judge(unknown_word(), {0: lambda _: made_up}).claim.signed.answer.stage == 0


@pytest.mark.exhaustive
def test_portable_answers_replay_and_lies_do_not():
    model = served("portable", noisy=True)
    assert judge(columns(), model=model) is None
    assert judge(columns(), {1: nudged}, model).claim.signed.answer.stage == 1


def test_the_model_is_loaded_once_for_all_honest_samples(monkeypatch):
    loads, load = [], replay._load
    monkeypatch.setattr(replay, "_load", lambda *a: loads.append(a[1].stage) or load(*a))
    for rows in (1, 2, 3):
        judge(columns(rows))
    assert loads == [0, 1]


def test_weights_that_went_bad_in_memory_convict_nobody():
    judge(columns())
    for loaded in replay.kept_by(replay.replay_stage).values():
        for tensor in loaded.stage._state.values():
            tensor.detach().add_(1)
    with pytest.raises(InconclusiveError, match="differ from each other"):
        judge(columns())
    assert judge(columns()) is None


def test_loaded_stages_give_way_when_memory_runs_out(monkeypatch):
    model, run, calls = served(), ServedStage.run, itertools.count()
    sample, payload = (replica := Pipeline(model)).answer(columns())

    def cramped(*arguments):
        if next(calls) == 1:
            raise MemoryError
        return run(*arguments)

    monkeypatch.setattr(ServedStage, "run", cramped)
    assert model.replayer().first_wrong(replica.claims(sample), payload) is None
    assert len(replay.kept_by(replay.replay_stage)) == 1


def test_a_machine_whose_probe_differs_cannot_tell():
    replica = Pipeline(model := served())
    replica.numerics[0] = structs.replace(replica.numerics[0], probe="0" * 64)
    sample, payload = replica.answer(columns(), lies={0: nudged})
    with pytest.raises(InconclusiveError, match="probe differs"):
        model.replayer().first_wrong(replica.claims(sample), payload)
