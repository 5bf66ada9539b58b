import pytest

from tdml.core import Digest, FormatError
from tdml.core.records import OpenRecord, Record, decode, digest_record, encode


class Payout(Record, frozen=True):
    wei: dict[str, int]
    model: Digest | None = None


def test_equal_records_give_equal_bytes_and_defaults_add_none():
    expected = b'{"version":1,"body":{"wei":{"a":1,"b":2}}}'
    assert encode(Payout({"b": 2, "a": 1})) == encode(Payout({"a": 1, "b": 2})) == expected
    assert digest_record(Payout({"a": 1})) != digest_record(Payout({"a": 2}))


def test_a_record_comes_back_with_every_wei():
    payout = Payout({"a": 2**256 - 1}, "ab" * 32)
    assert decode(encode(payout), Payout) == payout


def test_an_unknown_version_gets_a_clear_message():
    with pytest.raises(FormatError, match=r"Payout has format version 2.*Upgrade"):
        decode(b'{"version":2,"body":[]}', Payout)


def test_a_field_from_a_later_release_is_refused_unless_the_record_is_open():
    class Advert(OpenRecord, frozen=True):
        wei: dict[str, int]

    later = b'{"version":1,"body":{"wei":{},"bonus":1}}'
    assert decode(later, Advert) == Advert({})
    with pytest.raises(FormatError, match="unknown field `bonus`"):
        decode(later, Payout)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{}",
        b'{"wei":{"a":"1"}}',
        b'{"wei":{"a":1.5}}',
        b'{"wei":{"\xff":1}}',
        b'{"wei":{"a":' + b"9" * 5000 + b"}}",
        b'{"wei":{},"model":"' + b"a" * 64 + b'\\n"}',
        b"[" * 100_000,
    ],
    ids=lambda body: repr(body[:24]),
)
def test_malformed_bytes_are_a_format_error(body):
    with pytest.raises(FormatError, match="Not a valid Payout"):
        decode(b'{"version":1,"body":' + body + b"}", Payout)


def test_deep_nesting_is_refused_even_when_a_library_lifts_the_recursion_limit():
    import eth_account  # noqa: F401

    hidden = b'["\\\\","]]]\\"]]]",'
    with pytest.raises(FormatError, match="nests more than"):
        decode(b'{"version":1,"body":' + hidden * 90_000, list)
    assert decode(encode(["[" * 500]), list) == ["[" * 500]
