import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdml.core import TdmlError
from tdml.core.units import (
    ETHER,
    Currency,
    currency_named_in,
    format_bytes,
    format_wei,
    parse_bytes,
    parse_seconds,
    parse_wei,
)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_wei, 1000, 1000),
        (parse_wei, "1000", 1000),
        (parse_wei, "1_000 wei", 1000),
        (parse_wei, " 1 ETH ", 10**18),
        (parse_wei, "0.5ether", 5 * 10**17),
        (parse_wei, "1.000000000000000001 ether", 10**18 + 1),
        (parse_wei, "1e-3 ether", 10**15),
        (parse_wei, "20 gwei", 20 * 10**9),
        (parse_bytes, "8GB", 8 * 10**9),
        (parse_bytes, "8 GiB", 8 * 2**30),
        (parse_bytes, "1.5g", 3 * 2**29),
        (parse_bytes, 4096, 4096),
        (parse_seconds, "90", 90),
        (parse_seconds, 0.5, 0.5),
        (parse_seconds, "250ms", 0.25),
        (parse_seconds, "5m", 300),
        (parse_seconds, "7d", 604800),
    ],
)
def test_amounts_are_read_exactly(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "advice"),
    [
        (parse_wei, "0,5 ether", "use a point for decimals"),
        (parse_wei, "0.5", "no unit.*'0.5 ether'"),
        (parse_wei, "1.0", "no unit.*'1.0 ether'"),
        (parse_wei, 0.5, "float.*'0.5 ether'"),
        (parse_wei, "0.5 wei", "not a whole number"),
        (parse_wei, -1, "negative"),
        (parse_wei, True, "one number"),
        (parse_wei, "", "one number"),
        (parse_wei, "1 btc", "'btc' is unknown"),
        (parse_wei, "1e70 ether", "more than a chain can count"),
        (parse_bytes, "8 gigs", "'gigs' is unknown.*8 GiB"),
        (parse_seconds, "1h30m", "one number"),
        (parse_seconds, "nan", "one number"),
    ],
)
def test_a_bad_amount_gets_its_cause_and_fix(parse, text, advice):
    with pytest.raises(TdmlError, match=advice):
        parse(text)


def test_amounts_are_written_in_the_unit_that_reads_best():
    amounts = [0, 1000, 20 * 10**9, 10**19, -(10**17)]
    written = ["0 ether", "1000 wei", "20 gwei", "10 ether", "-0.1 ether"]
    assert list(map(format_wei, amounts)) == written
    sizes = [0, 1023, 1536, 2**20 - 1, 8 * 2**30, 2**40]
    written = ["0 B", "1023 B", "1.5 KiB", "1.0 MiB", "8.0 GiB", "1.0 TiB"]
    assert list(map(format_bytes, sizes)) == written


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**256 - 1))
def test_writing_money_loses_no_wei(wei):
    assert parse_wei(format_wei(wei)) == wei


USDC = Currency("USDC", 6)


@pytest.mark.parametrize("text", ["2.5 USDC", "2.5usdc", " 2.5 tokens ", "2500000", 2_500_000])
def test_an_amount_of_a_token_is_read_in_its_own_decimals(text):
    assert USDC.parse(text) == 2_500_000
    assert USDC.format(USDC.parse(text)) == "2.5 USDC"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 ether", "pays in USDC"),
        ("2.5", "has no unit"),
        (2.0, "has no unit"),
        ("2 DAI", "'dai' is unknown"),
        ("2,5 USDC", "comma"),
        ("0.0000001 USDC", "6 decimal places"),
    ],
)
def test_an_amount_that_is_not_in_the_token_is_refused(text, cause):
    with pytest.raises(TdmlError, match=cause):
        USDC.parse(text)


def test_an_amount_tells_whether_it_is_in_a_token():
    assert [currency_named_in(each) for each in ("1 ETH", "1e3 gwei", "1 ehter", 5)] == [ETHER] * 4
    for text in ("25 USDC", "2.5e1USDC", "25 tokens", "25 wstETH"):
        assert currency_named_in(text).parse(text) == 25 * 10**18
