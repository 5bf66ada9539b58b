"""What a client does about a portable job before it pays, and what it computes afterwards."""

import pytest
import torch
import torch.nn.functional as F
from msgspec import structs
from torch import nn

from tdml.arithmetic.portable import kernel
from tdml.arithmetic.portable.kernel import only_backends
from tdml.core import FormatError, decode, encode
from tdml.core.blobs import DiscardedBlobs, MemoryBlobs
from tdml.protocol.metadata import Notice
from tdml.scheduling.validation import validate_spec
from tdml.training.evaluation import evaluate
from tdml.training.parts import Snapshot, read_parts
from tdml_client import JobError, JobWarning, portability
from tdml_client.following import metrics
from tdml_client.following.metrics import predict
from tdml_client.map_jobs import map_job, prepare_map
from tdml_client.preparation import Target, prepare
from tdml_client.terms import usual_posting
from tests.client.test_staffing import choose, network
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.scheduling.postings import terms_for

pytestmark = pytest.mark.filterwarnings("error::tdml.core.JobWarning")


@pytest.fixture(autouse=True)
def _nothing_compiles():
    with only_backends(()):
        yield


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, rows):
        return self.function(rows)


def around(*functions):
    return nn.Sequential(nn.Linear(12, 8), *map(Applying, functions), nn.Linear(8, 3))


def prepared(model=None, version=2, **settings):
    job = small_job(model, **{"arithmetic": "portable"} | settings)
    return prepare(job, Target(2, execution_version=version), lambda _: DiscardedBlobs())


def test_an_unknown_arithmetic_and_screening_are_refused():
    with pytest.raises(JobError, match=r"arithmetic is 'exact'.*native, portable, portable-fast"):
        small_job(arithmetic="exact")
    with pytest.raises(JobError, match="nothing to screen"):
        small_job(arithmetic="portable-fast", replay="screen")


def test_old_nodes_neither_get_nor_misread_a_portable_job():
    with pytest.raises(JobError, match="needs execution version 2 for arithmetic"):
        choose(network("vSSTT"), arithmetic="portable")
    with pytest.raises(JobError, match="needs execution version 2"):
        prepared(version=1)
    notice = structs.replace(prepared().notice, execution_version=1)
    assert notice.format_version() == 2
    assert decode(encode(notice), Notice).arithmetic == "portable"
    assert b"arithmetic" not in encode(prepared(arithmetic="native").notice)


@pytest.mark.parametrize("settings", [{"mode": "gradient"}, {"train": "clinic"}], ids=str)
def test_every_mode_carries_the_arithmetic(settings):
    made = prepared(arithmetic="portable-fast", **settings)
    assert made.notice.arithmetic == made.spec.arithmetic.name == "portable-fast"


def test_a_map_job_carries_it_and_is_checked():
    def mapped(function):
        job = map_job(function, blobs(8)[0], None, {"arithmetic": "portable"})
        return prepare_map("predict", job, Target(1), lambda _: DiscardedBlobs())

    assert mapped(torch.tanh).notice.arithmetic == "portable"
    with pytest.raises(JobError, match=r"lgamma.*no portable form"):
        mapped(torch.lgamma)


def test_all_that_is_outside_the_set_is_refused_at_once_by_layer():
    model = around(torch.lgamma, torch.digamma, lambda rows: rows.bfloat16().float(), torch.lgamma)
    with pytest.raises(JobError) as refusal:
        prepared(model)
    _, gamma, digamma, narrow, way_out = str(refusal.value).splitlines()
    assert gamma == "- Layer '1', '4' (lgamma): It has no portable form."
    assert digamma.startswith("- Layer '2' (digamma)")
    assert narrow.startswith("- Layer '3'") and "bfloat16" in narrow
    assert 'arithmetic="native"' in way_out and "Nothing was paid" in way_out


def test_weights_that_are_not_float32_are_refused():
    rows, labels = blobs(64)
    data = {"train": (rows.double(), labels), "validation": (rows.double(), labels)}
    with pytest.raises(JobError, match=r"\(weight, bias\): It is trained in float64"):
        prepared(small_model().double(), **data)


def test_float64_numpy_data_is_named_where_no_weights_narrow_it():
    def mapped(function, dtype):
        job = map_job(function, blobs(8)[0].numpy().astype(dtype), None, {"arithmetic": "portable"})
        return prepare_map("predict", job, Target(1), lambda _: DiscardedBlobs())

    with pytest.raises(JobError, match=r'The data holds float64: .*astype\("float32"\)'):
        mapped(torch.tanh, "float64")
    assert mapped(torch.tanh, "float32").notice.portable
    assert mapped(small_model(), "float64").notice.portable
    with pytest.raises(JobError, match=r'"native"\. Nothing was paid'):
        mapped(torch.lgamma, "float64")


def test_a_portable_job_is_not_told_to_move_autocast_to_where_it_is_refused():
    with torch.autocast("cpu"):
        with pytest.warns(JobWarning, match='To keep it, use arithmetic="native", and put'):
            prepared()
        with pytest.warns(JobWarning, match="To keep it, put"):
            small_job()


def test_a_validator_refuses_what_a_client_should_have():
    def vet(made, recipe, notice):
        spec = structs.replace(made.spec, recipe=structs.replace(made.spec.recipe, **recipe))
        validate_spec(spec, terms_for(pipelines=2), structs.replace(made.notice, **notice))

    portable, sound = {"arithmetic": "portable"}, prepared()
    vet(sound, {}, {})
    with pytest.raises(FormatError, match=r"Layer '1' \(lgamma\)"):
        vet(prepared(around(torch.lgamma), arithmetic="native"), portable, portable)
    for said in (None, "portable-fast"):
        with pytest.raises(FormatError, match="another arithmetic than its notice"):
            vet(sound, {}, {"arithmetic": said})
    with pytest.raises(FormatError, match="screening"):
        vet(sound, {}, {"replay": "screen"})


def test_outlier_features_bring_a_warning_at_14_bits_and_dropout_none():
    scales = torch.tensor([3000.0] + [1.0] * 7)
    model = around(lambda rows: rows * scales)
    model[2].weight.data /= scales
    with pytest.warns(JobWarning, match=r'from native: .*its output by .*"portable" rounds less'):
        prepared(model, arithmetic="portable-fast")
    prepared(model)
    prepared(nn.Sequential(*small_model(), nn.Dropout(0.5)), arithmetic="portable-fast")


def test_a_gradient_that_is_a_tenth_off_brings_a_warning_only_at_20_bits(monkeypatch):
    monkeypatch.setattr(portability._Trial, "gaps", lambda trial, graph: {"gradient": 0.1})
    with pytest.warns(JobWarning, match=r'its gradient by 10.0%.*"native" rounds less'):
        prepared()
    prepared(arithmetic="portable-fast")


def test_the_trial_leaves_the_model_and_the_generator_as_they_were():
    model = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    native = prepared(model, arithmetic="native")
    job, before = small_job(model, arithmetic="portable"), torch.get_rng_state()
    assert prepare(job, Target(2), lambda _: DiscardedBlobs()).model_digest == native.model_digest
    assert torch.equal(torch.get_rng_state(), before)
    assert all(each.grad is None for each in model.parameters())


def test_wages_and_deadlines_allow_for_the_slower_step():
    def posting(name):
        job = small_job(arithmetic=name, steps_per_round=2000, round_timeout=None)
        return usual_posting(job, prepare(job, Target(2), lambda _: DiscardedBlobs()))

    native, fast, full = map(posting, ("native", "portable-fast", "portable"))
    assert native.times.round < fast.times.round < full.times.round
    assert full.times.round > 2.5 * native.times.round
    assert full.terms.round_timeout > native.terms.round_timeout
    assert full.terms.pipeline_wage > native.terms.pipeline_wage


def test_metrics_see_the_outputs_that_the_validator_scores():
    store, job = MemoryBlobs(), small_job(arithmetic="portable-fast")
    spec = (made := prepare(job, Target(2), lambda _: store)).spec
    tensors = read_parts(spec.parts, Snapshot.read(made.model_digest, store), store)
    scored = evaluate(spec, lambda _: tensors, spec.folds, store).loss
    output, target = predict(spec, tensors, store)
    native = F.cross_entropy(job.model(job.validation[0]).double(), job.validation[1]).item()
    assert abs(F.cross_entropy(output.double(), target).item() - scored) < abs(native - scored) / 4


def test_metrics_wait_for_backends_only_once_a_pass_has_taken_long(monkeypatch):
    store, job = MemoryBlobs(), small_job(arithmetic="portable")
    spec = (made := prepare(job, Target(2), lambda _: store)).spec
    tensors = read_parts(spec.parts, Snapshot.read(made.model_digest, store), store)
    asked = set()
    monkeypatch.setattr(
        kernel.Kernel, "backends_on", lambda *_: asked.add(kernel._allowed.get()) or []
    )

    def allowed_after(seconds):
        monkeypatch.setattr(metrics, "_SECONDS_WITHOUT_BACKENDS", seconds)
        asked.clear()
        with only_backends(["fused"]):
            predict(spec, tensors, store)
        return set().union(*asked)

    assert allowed_after(600) == set()
    assert allowed_after(0) == {"fused"}
