import math

import pytest
import torch
from torch import nn

from tdml.compression import CODECS, ErrorFeedback, codec, sparse
from tdml.core import FormatError, JobError
from tdml.core.tensors import TensorSpec, pack

NAMES = [None, *CODECS, "sparse:0.01", "sparse:1"]
SHAPES = [(), (0, 3), (10,), (3, 5), (2049, 1), (5000,), (301, 77)]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def round_trip(name, delta):
    return codec(name).decode("w", codec(name).encode("w", delta), TensorSpec.of(delta))


def size_bytes(tensors):
    return sum(memoryview(piece).nbytes for piece in pack(tensors))


@pytest.mark.parametrize("name", NAMES)
def test_specs_foretell_the_encoding_and_decoding_restores_the_spec(name):
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        for shape in SHAPES:
            delta = noise(*shape).to(dtype)
            spec, encoded = TensorSpec.of(delta), codec(name).encode("w", delta)
            assert {k: TensorSpec.of(v) for k, v in encoded.items()} == codec(name).specs("w", spec)
            assert TensorSpec.of(codec(name).decode("w", encoded, spec)) == spec
            assert torch.equal(delta, noise(*shape).to(dtype))


@pytest.mark.parametrize("name", NAMES)
def test_integers_flags_and_zeros_come_back_exactly(name):
    for delta in (torch.tensor(2**40 + 1), noise(99, 99) > 0, torch.zeros(99, 99)):
        assert torch.equal(round_trip(name, delta), delta)


@pytest.mark.parametrize("name", NAMES)
def test_memory_layout_does_not_change_the_bytes(name):
    delta = noise(32, 16, 3, 3)
    other = delta.contiguous(memory_format=torch.channels_last)
    first, second = (b"".join(pack(codec(name).encode("w", x))) for x in (delta, other))
    assert first == second


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_non_finite_update_stays_non_finite(name, poison):
    for shape in [(10,), (3, 5), (301, 77)]:
        delta = noise(*shape)
        delta.view(-1)[-1] = poison
        assert not round_trip(name, delta).isfinite().all()


@pytest.mark.parametrize("name", CODECS)
def test_a_variance_that_falls_almost_to_zero_stays_positive(name):
    start = noise(512).abs() + 0.1
    assert (start + round_trip(name, 1e-5 - start) > 0).all()


@pytest.mark.parametrize(("name", "tolerance"), [("bf16", 0.002), ("int8", 0.008)])
def test_dense_codecs_are_close(name, tolerance):
    delta = noise(301, 77)
    assert (round_trip(name, delta) - delta).norm() < tolerance * delta.norm()


@pytest.mark.parametrize("share", [0.01, 0.0625, 0.3, 1])
def test_sparse_keeps_the_largest_entries_their_signs_and_the_norm(share):
    delta = noise(200_003)
    decoded = round_trip(f"sparse:{share}", delta)
    kept = decoded != 0
    assert kept.sum() == math.ceil(share * len(delta))
    assert (delta[~kept].abs() <= delta[kept].abs().min()).all()
    assert torch.equal(decoded[kept].sign(), delta[kept].sign())
    assert float(decoded.norm()) == pytest.approx(float(delta.norm()), rel=0.005)


def test_sparse_breaks_ties_by_position():
    assert round_trip("sparse", torch.ones(32_000)).nonzero().ravel().tolist() == [*range(2000)]


@pytest.mark.parametrize("factor", [0, 0.01, 100])
def test_sparse_keeps_the_largest_entries_however_misleading_its_sample(factor):
    delta = noise(64_000).mul(8).round()  # with many ties
    delta[:: sparse._SAMPLE_STRIDE] *= factor
    largest = delta.abs().sort(descending=True, stable=True).indices[:4000]
    assert torch.equal(round_trip("sparse", delta).nonzero().ravel(), largest.sort().values)


def test_sparse_leaves_untouched_rows_untouched():
    delta = torch.zeros(1000, 16)
    delta[[3, 999]] = noise(2, 16)
    assert torch.equal(round_trip("sparse", delta) != 0, delta != 0)


def test_sparse_shrinks_the_reference_cnn_fifty_times_headers_included():
    layers = []
    for narrow, wide in [(1, 16), (16, 32)]:
        layers += [nn.Conv2d(narrow, wide, 3), nn.BatchNorm2d(wide), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    update, encoded = model.state_dict(), {}
    for name, delta in update.items():
        encoded |= codec("sparse").encode(name, delta)
    assert size_bytes(update) >= 50 * size_bytes(encoded)


@pytest.mark.parametrize("name", NAMES)
def test_missing_or_misshapen_parts_are_refused(name):
    delta = noise(301, 77)
    encoded = codec(name).encode("w", delta)
    for key, part in encoded.items():
        without = {k: v for k, v in encoded.items() if k != key}
        for hostile in (without, without | {key: part[1:]}, without | {key: part.double()}):
            with pytest.raises(FormatError, match=key):
                codec(name).decode("w", hostile, TensorSpec.of(delta))


@pytest.mark.parametrize(
    ("planes", "tail", "complaint"),
    [(0, [255] * 200, "may keep"), (0, [192, 0], "twice"), (255, [1], "has only")],
)
def test_hostile_sparse_positions_are_refused(planes, tail, complaint):
    delta = noise(5000)
    encoded = codec("sparse").encode("w", delta)
    encoded["w"].zero_()
    encoded["w"][: 3 * 1024 // 8] = planes
    encoded["w"][-len(tail) :] = torch.tensor(tail, dtype=torch.uint8)
    with pytest.raises(FormatError, match=complaint):
        codec("sparse").decode("w", encoded, TensorSpec.of(delta))


@pytest.mark.parametrize("name", ["zip", "", "sparse:", "sparse:0", "sparse:2", "sparse:nan"])
def test_bad_names_are_refused(name):
    with pytest.raises(JobError, match="sparse"):
        codec(name)


@pytest.mark.parametrize("name", [*CODECS, "sparse:0.01"])
def test_error_feedback_loses_nothing_and_owes_a_bounded_amount(name):
    feedback, delta = ErrorFeedback(codec(name)), noise(100, 200)
    spec = TensorSpec.of(delta)
    sent = sum(codec(name).decode("w", feedback.encode("w", delta), spec) for _ in range(100))
    torch.testing.assert_close(sent + feedback.residuals["w"], 100 * delta, atol=2e-3, rtol=0)
    assert feedback.residuals["w"].norm() < 15 * delta.norm()


def test_error_feedback_resumes_from_its_residuals():
    first, second = ErrorFeedback(codec("sparse")), ErrorFeedback(codec("sparse"))
    first.encode("w", noise(99, 99))
    saved = first.residuals
    expected = first.encode("w", noise(99, 99, seed=1))
    second.restore(saved)
    torch.testing.assert_close(second.encode("w", noise(99, 99, seed=1)), expected, atol=0, rtol=0)
