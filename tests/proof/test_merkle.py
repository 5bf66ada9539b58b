from hypothesis import given, settings
from hypothesis import strategies as st

from tdml.core import digest_of
from tdml.proof import merkle

quick = settings(derandomize=True, deadline=None, max_examples=60)
places = st.integers(1, 70).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n - 1)))
OTHER = digest_of(b"other")


def tree(count, index):
    leaves = [digest_of(b"%d" % number) for number in range(count)]
    return leaves, merkle.root(leaves), merkle.prove(leaves, index)


@quick
@given(places)
def test_a_short_proof_holds_for_its_leaf_at_its_index_alone(place):
    count, index = place
    leaves, root, proof = tree(count, index)
    assert len(proof) <= (count - 1).bit_length()
    indices = range(-1, count + 1)
    assert [n for n in indices if merkle.includes(root, leaves[index], n, count, proof)] == [index]
    assert not merkle.includes(root, OTHER, index, count, proof)


@quick
@given(places)
def test_a_proof_that_is_altered_cut_or_padded_fails(place):
    count, index = place
    leaves, root, proof = tree(count, index)
    forged = [(*proof, OTHER), (OTHER, *proof)]
    for n in range(len(proof)):
        forged += [(*proof[:n], OTHER, *proof[n + 1 :]), proof[:n] + proof[n + 1 :]]
    assert not any(merkle.includes(root, leaves[index], index, count, each) for each in forged)


@quick
@given(places)
def test_the_root_binds_every_leaf_and_their_number(place):
    count, index = place
    leaves, root, _ = tree(count, index)
    altered = [*leaves[:index], OTHER, *leaves[index + 1 :]]
    assert root not in map(merkle.root, (altered, leaves[:-1], [*leaves, leaves[-1]]))


def test_a_branch_cannot_pass_as_a_leaf():
    leaves, root, _ = tree(4, 0)
    left, right = merkle.root(leaves[:2]), merkle.root(leaves[2:])
    assert not merkle.includes(root, left, 0, 2, [right])
    assert merkle.root([left, right]) != root
