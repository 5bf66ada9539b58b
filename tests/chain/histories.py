"""Real histories of the contracts, and the proof that a saved or rewound fold is the right one."""

import random
from functools import cache
from itertools import groupby

from msgspec.structs import replace

from tdml.chain.disk.history import History
from tdml.chain.reading.trail import Cursor
from tdml.core.units import ETHER
from tests.chain.test_ledger import eventful_job_1, eventful_job_2, job_with_late_work
from tests.contracts.world import shared_world

_JOBS = {1: [eventful_job_1], 2: [eventful_job_2, job_with_late_work]}


@cache
def branches(version):
    """The logs of jobs that emit every event between them. They fork from one chain."""
    world, found = shared_world(version), []
    for job in _JOBS[version]:
        list(job(world))
        found.append([log for log in world.chain.logs if log.address in world.reader.addresses])
    return found


def blocks_of(logs):
    groups = groupby(logs, lambda log: Cursor(log.block, log.block_hash))
    return [(list(group), cursor) for cursor, group in groups]


def state_of(fold):
    """Types and the order of keys count too, since nodes act in that order."""

    def exact(value):
        if isinstance(value, dict):
            return type(value), [(exact(key), exact(each)) for key, each in value.items()]
        if isinstance(value, tuple | list):
            return type(value), list(map(exact, value))
        if fields := getattr(value, "__struct_fields__", ()):
            return type(value), [exact(getattr(value, name)) for name in fields]
        return type(value), value, value is ETHER

    return [
        {name: exact(value) for name, value in vars(ledger).items() if name != "_deployments"}
        for ledger in map(_with_defaults, fold.ledgers)
    ]


def _with_defaults(ledger):
    twin = ledger.copy()
    for kind in type(ledger).__mro__:
        for name in vars(kind).get("__annotations__", ()):
            setattr(twin, name, getattr(ledger, name))
    return twin


def states_along(logs, new_fold):
    """By block, what folding from the first log gives."""
    fold = new_fold()
    states = {-1: state_of(fold)}
    for block, cursor in blocks_of(logs):
        for log in block:
            fold.apply(log)
        states[cursor.block] = state_of(fold)
    return states


def check_every_block(logs, new_fold, open_store):
    """Restart after each block on the way up, and undo each on the way down."""
    states, blocks = states_along(logs, new_fold), blocks_of(logs)
    history = History(open_store(), new_fold)
    for block, cursor in blocks:
        history.extend(block, cursor)
        history.save()
        history.store.close()
        history = History(open_store(), new_fold)
        assert (history.cursor, state_of(history.fold)) == (cursor, states[cursor.block])
    assert history.store.snapshot(), "no snapshot was saved, so none was tried"
    for _, cursor in reversed(blocks):
        history.rewind(cursor.block - 1)
        assert history.cursor.block < cursor.block
        assert state_of(history.fold) == states[history.cursor.block]
    history.store.close()


def check_random_walk(branches, new_fold, open_store, seed, steps):
    """Two processes share a file, on a chain that grows and reorgs, and each restarts at will."""
    chance = random.Random(seed)
    states = [states_along(logs, new_fold) for logs in branches]
    branch, chain = 0, blocks_of(branches[0])
    height = len(chain) // 2
    readers = [History(open_store(), new_fold) for _ in range(2)]
    for step in range(steps):
        height = min(len(chain), height + chance.randrange(6))
        if chance.random() < 0.4:
            branch = chance.randrange(len(branches))
            depth = chance.choice([1, 1, 2, 3, 7, 20, height])
            chain, fork = _reorganised(chain, branches[branch], max(0, height - depth), step)
            height = min(len(chain), fork + 1 + chance.randrange(depth + 2))
        index = chance.randrange(len(readers))
        if chance.random() < 0.3:
            readers[index].store.close()
            readers[index] = History(open_store(), new_fold)
        history, canonical = readers[index], {cursor for _, cursor in chain[:height]}
        while (fork := history.trail.fork_point(canonical.__contains__)) != history.cursor:
            history.rewind(fork.block)
        assert state_of(history.fold) == states[branch][history.cursor.block]
        if due := [each for each in chain[:height] if each[1].block > history.cursor.block]:
            history.extend([log for logs, _ in due for log in logs], due[-1][1])
        assert state_of(history.fold) == states[branch][chain[height - 1][1].block]
        if chance.random() < 0.7:
            history.save(snapshot=chance.random() < 0.7)
    for history in readers:
        history.store.close()


def _reorganised(chain, logs, most_kept, salt):
    """The blocks of `logs`. They have new hashes from where they differ, or from `most_kept`."""

    def content(block):
        return [replace(log, block_hash="") for log in block[0]]

    blocks, kept = blocks_of(logs), 0
    while kept < min(most_kept, len(blocks) - 1) and content(chain[kept]) == content(blocks[kept]):
        kept += 1
    later = [log for block, _ in blocks[kept:] for log in block]
    mined = [replace(log, block_hash=f"0x{salt:032x}{log.block:032x}") for log in later]
    return chain[:kept] + blocks_of(mined), kept
