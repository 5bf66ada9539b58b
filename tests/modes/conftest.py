from tests.judging.conftest import _unpin_numerics  # noqa: F401
