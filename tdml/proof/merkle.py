"""Merkle trees over digests, shaped as in RFC 6962."""

from collections.abc import Sequence

from tdml.core import Digest, digest_of


def root(leaves: Sequence[Digest]) -> Digest:
    if len(leaves) <= 1:
        return _leaf(leaves[0]) if leaves else digest_of(b"")
    split = _split(len(leaves))
    return _branch(root(leaves[:split]), root(leaves[split:]))


def prove(leaves: Sequence[Digest], index: int) -> tuple[Digest, ...]:
    """The siblings on the way from a leaf up to the root."""
    if len(leaves) == 1:
        return ()
    split = _split(len(leaves))
    if index < split:
        return (*prove(leaves[:split], index), root(leaves[split:]))
    return (*prove(leaves[split:], index - split), root(leaves[:split]))


def includes(top: Digest, leaf: Digest, index: int, count: int, proof: Sequence[Digest]) -> bool:
    """Whether `leaf` is number `index` of the `count` leaves under `top`."""
    return 0 <= index < count and _climb(leaf, index, count, proof) == top


def _climb(leaf: Digest, index: int, count: int, proof: Sequence[Digest]) -> Digest | None:
    if count == 1 or not proof:
        return _leaf(leaf) if count == 1 and not proof else None
    split = _split(count)
    if index < split:
        left = _climb(leaf, index, split, proof[:-1])
        return left and _branch(left, proof[-1])
    right = _climb(leaf, index - split, count - split, proof[:-1])
    return right and _branch(proof[-1], right)


def _split(count: int) -> int:
    return 1 << (count - 1).bit_length() - 1


# The prefixes keep a branch from passing as a leaf.
def _leaf(digest: Digest) -> Digest:
    return digest_of(b"\x00" + bytes.fromhex(digest))


def _branch(left: Digest, right: Digest) -> Digest:
    return digest_of(b"\x01" + bytes.fromhex(left + right))
