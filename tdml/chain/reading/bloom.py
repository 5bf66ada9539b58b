"""Reading a block's `logsBloom`, which can show without another call that a log is absent."""

from functools import cache

from eth_utils.crypto import keccak

from tdml.wallet import Address


def may_have_logs_of(bloom: int | None, address: Address) -> bool:
    bits = _bits(address)
    return bloom is None or bloom & bits == bits


@cache
def _bits(address: Address) -> int:
    digest = keccak(bytes.fromhex(address[2:]))
    return sum({1 << (int.from_bytes(digest[at : at + 2]) & 2047) for at in (0, 2, 4)})
