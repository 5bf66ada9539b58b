import pytest

from tdml.rpc import RefusedError
from tdml_node.validator.access import parse_scope


@pytest.mark.parametrize(
    "scope", ["{}/models", "{}/work/1-1", "1/work/{}-1", "1/work/1-{}", "1/work/state-{}"]
)
def test_a_vault_has_one_scope_so_that_an_upload_to_it_is_staged_once(scope):
    assert all(parse_scope(scope.format(number)) for number in (0, 7, 100))
    with pytest.raises(RefusedError, match="names no vault"):
        parse_scope(scope.format("07"))
