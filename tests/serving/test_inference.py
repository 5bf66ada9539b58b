import pytest
import torch

from tdml.core import FormatError
from tdml.core.tensors import unpack
from tdml.graph.runtime.stage import Stage
from tdml.serving.inference import GraphError, serving_probe
from tests.serving.replicas import BATCH_ROWS, columns, packed, served, unknown_word


def through(stages, batch, number=0):
    data = packed(batch)
    for stage in stages:
        data = stage.run(number, len(batch["ids"]), data)
    return data


@pytest.mark.parametrize("rows", [1, BATCH_ROWS])
def test_any_number_of_stages_gives_what_the_model_does(rows):
    model, batch = served(), columns(rows)
    with torch.no_grad():
        expected = packed({"output": model.module(**batch)})
    assert [through(model.stages(count), batch) for count in (1, 2, 3)] == [expected] * 3


def test_an_answer_depends_on_neither_earlier_batches_nor_the_buffer_that_it_came_in():
    (stage,), data = served().stages(1), packed(columns())
    first = stage.run(0, 3, data)
    stage.run(1, 2, packed(columns(2, seed=1)))
    with pytest.raises(GraphError):
        stage.run(2, 3, packed(unknown_word()))
    for offset in (1, 8, 24):
        buffer = bytearray(offset) + data
        assert stage.run(0, 3, memoryview(buffer)[offset:]) == first
        assert buffer[offset:] == data


def test_a_requests_number_decides_what_the_graph_draws():
    model, batch = served(noisy=True), columns()
    assert through(model.stages(1), batch, 5) == through(model.stages(2), batch, 5)
    assert through(model.stages(1), batch, 5) != through(model.stages(1), batch, 6)


def test_whatever_nan_the_owner_sends_comes_back_as_the_plain_one():
    odd = torch.full((3, 5, 1), -1, dtype=torch.int32).view(torch.float32)
    output = unpack(through(served().stages(2), columns(mask=odd)))["output"]
    assert output.view(torch.int32).unique().tolist() == [0x7FC00000]


@pytest.mark.parametrize(
    ("rows", "data", "complaint"),
    [
        (2, packed(columns(3)), "should be"),
        (3, packed(columns(3, mask=torch.ones(3, 5, 1).double())), "'mask' is float64"),
        (3, packed({"ids": columns()["ids"]}), "'mask' is missing"),
        (3, packed(columns(3))[:-1], "bytes"),
        (0, packed(columns(0)), "1 to 4 rows"),
        (BATCH_ROWS + 1, packed(columns(BATCH_ROWS + 1)), "1 to 4 rows"),
    ],
    ids=["rows", "dtype", "missing", "short", "empty", "too-many"],
)
def test_what_is_no_input_is_refused_and_is_no_failure_of_the_graph(rows, data, complaint):
    with pytest.raises(FormatError, match=complaint):
        served().stages(1)[0].run(0, rows, data)


def test_a_failure_of_the_graph_names_its_layer():
    with pytest.raises(GraphError, match=r"IndexError.*embedding.*words"):
        through(served().stages(2), unknown_word())


def test_a_fault_of_the_machine_never_passes_for_a_failure_of_the_graph(monkeypatch):
    stages, forward = served().stages(1), Stage.forward
    expected, faults = through(stages, columns()), []

    def faulty(*arguments):
        if faults:
            raise faults.pop()
        return forward(*arguments)

    monkeypatch.setattr(Stage, "forward", faulty)
    faults[:] = [RuntimeError("could not create a primitive")]
    assert through(stages, columns()) == expected
    faults[:] = [RuntimeError("could not create a primitive")] * 3
    with pytest.raises(RuntimeError, match="primitive"):
        through(stages, columns())
    faults[:] = [MemoryError()]
    with pytest.raises(MemoryError):
        through(stages, columns())


def test_the_probe_takes_every_batch_size():
    probe = serving_probe((model := served()).spec, model.cuts(2), 1)
    assert [shape.rows for (shape,) in probe.steps] == [1, 2, 3, 4]
