from tests.rpc.conftest import node  # noqa: F401
