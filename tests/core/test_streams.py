import random
from itertools import pairwise, repeat

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdml.core import FormatError
from tdml.core.streams import PieceReader, collect, regroup
from tests.rpc.calls import MIB

DATA = random.Random(0).randbytes(2 * MIB + 5)
places = st.lists(st.integers(0, len(DATA)) | st.sampled_from([MIB, 2 * MIB]), max_size=6)


def cut(at):
    return [DATA[start:end] for start, end in pairwise([0, *sorted(at), len(DATA)])]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(places, places)
def test_bytes_survive_regrouping_and_taking_apart(sent_at, taken_at):
    assert list(regroup(cut(sent_at))) == cut([MIB, 2 * MIB])
    reader = PieceReader(cut(sent_at))
    assert all(b"".join(reader.take(len(part))) == part for part in cut(taken_at))
    reader.finish()


def test_a_piece_is_measured_in_bytes_whatever_its_items():
    array = np.ones((600, 600), np.float32)
    assert b"".join(regroup([array.data, np.ones((0, 3)).data])) == array.tobytes()


def test_a_stream_of_the_wrong_length_is_refused():
    with pytest.raises(FormatError, match="ended 2 bytes early"):
        list(PieceReader([b"abc"]).take(5))
    with pytest.raises(FormatError, match="longer than"):
        PieceReader([b"abc"]).finish()
    with pytest.raises(FormatError, match="limit of 10 bytes"):
        collect(repeat(b"abc"), limit_bytes=10)
