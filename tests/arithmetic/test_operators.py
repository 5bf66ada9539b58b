import pytest

from tests.arithmetic.cases import all_cases
from tests.arithmetic.checks import check_bits, check_operator

CASES = all_cases()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_an_operator_is_accurate_and_gives_the_same_bits_anywhere(case):
    options = {"arithmetic": case.arithmetic, **case.kwargs}
    if case.bits_only:
        check_bits(case.name, *case.args, **options)
    else:
        check_operator(case.name, *case.args, tolerance=case.tolerance, **options)
