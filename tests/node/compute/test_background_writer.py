import pytest

from tdml.core import TdmlError
from tdml_node.compute.background_writer import BackgroundWriter


def test_an_unforeseen_error_reaches_whoever_waits_for_the_write():
    writer = BackgroundWriter(lambda: True, lambda _: None)
    writer.submit(lambda: 1 / 0, 1)
    with pytest.raises(TdmlError, match="ZeroDivisionError"):
        writer.flush()
