"""Who can work with whom, by the listings alone, and what is said to those who cannot."""

import pytest
from msgspec.structs import replace

from tdml.core import encode
from tdml.protocol.metadata import listing_of, pool_of, portable_pool
from tdml.protocol.state import PipelineState
from tdml.scheduling.hiring import why_unstaffed
from tdml.scheduling.panels import pools_of
from tdml.scheduling.replayability import why_not_replayable
from tdml_client import JobError, JobWarning
from tdml_client.judges import Judges
from tdml_client.posting import posting_for
from tdml_client.posting_records import Conditions
from tdml_client.terms import request_of
from tests.client.test_posting import choose, prepared
from tests.end_to_end.jobs import small_job
from tests.scheduling.postings import POOL, PROFILE, by_address, job_for, server, trainer, validator
from tests.scheduling.test_admission import CARD, DRAWN, NAMED, NOTICE, why_not

pytestmark = pytest.mark.filterwarnings("error::tdml.core.JobWarning")

PASSES = {"portable": True}
PORTABLE = replace(NOTICE, arithmetic="portable")
FROM_ANYONE = replace(DRAWN, panel_pool=portable_pool(2))


def volunteer(name, stake=10**19, **listed):
    node = validator(name, stake=stake, listed=PASSES | listed)
    return replace(node, pools=pools_of(listing_of(node)))


def machine(name):
    return PASSES | {"profiles": (replace(PROFILE, instructions=str(name)),)}


ALIKE = [volunteer(name) for name in ("validator", 0, 1, 2)]
UNLIKE = [volunteer(name, **machine(name)) for name in ("validator", 0, 1, 2)]


def test_a_portable_job_takes_any_machine_that_passes_and_no_other():
    def why(node):
        return why_not(node, FROM_ANYONE, UNLIKE, PORTABLE)

    assert why(trainer("ann", listed=PASSES | {"profiles": (CARD,), "ranks": 64})) is None
    assert why(UNLIKE[0]) is None
    assert why(server("relays only")) is None
    assert "known-answer tests" in why(trainer("ann"))
    assert "known-answer tests" in why(validator("validator"))


def test_each_arithmetic_has_its_own_pool():
    ann = trainer("ann", listed=PASSES)
    assert ALIKE[0].pools == (POOL, portable_pool(2), pool_of(1, PROFILE))
    assert portable_pool(2) not in pools_of(listing_of(validator("failed")))
    assert "not its validator's" in why_not(ann, FROM_ANYONE, ALIKE)
    assert "not its validator's" in why_not(ann, DRAWN, ALIKE, PORTABLE)


def test_unlike_validators_make_a_drawn_panel_only_for_portable_jobs():
    ann = trainer("ann", listed=machine("validator"))
    assert why_not(ann, NAMED, UNLIKE) is None
    assert "names its own panel" in why_not(ann, NAMED, UNLIKE, PORTABLE)
    assert choose(UNLIKE).pool is None
    assert choose(UNLIKE, portable=True).pool == portable_pool(2)


def test_validators_that_fail_the_tests_are_not_chosen_or_accepted_as_a_panel():
    failed = [validator(n, pools=()) for n in range(3)]
    assert choose([*failed, ALIKE[0]], portable=True) == Judges(ALIKE[0].address)
    with pytest.raises(JobError, match="No validator on this network has passed"):
        choose(failed, portable=True)
    reason = why_not(trainer("ann", listed=PASSES), NAMED, [ALIKE[0], *failed], PORTABLE)
    assert reason == "no majority of the job's panel runs portable arithmetic"


def test_a_trainer_beyond_the_validators_threads_or_ranks_does_not_apply():
    judges = [volunteer("validator", most_threads=16, most_ranks=8), *ALIKE[1:]]

    def why(threads, ranks, notice=NOTICE):
        hardware = replace(listing_of(trainer("ann")).hardware, threads=threads)
        listing = replace(listing_of(trainer("ann")), hardware=hardware, ranks=ranks, **PASSES)
        return why_not(replace(trainer("ann"), listing=encode(listing)), DRAWN, judges, notice)

    assert why(16, 8) is None
    assert "17 threads" in why(17, 1) and 'arithmetic="portable"' in why(17, 1)
    assert "9 ranks" in why(1, 9)
    assert why(17, 9, replace(NOTICE, replay="screen")) is None


def test_under_a_validator_with_a_card_a_seat_must_match_the_jobs_pool():
    judges = [volunteer(name, profiles=(CARD, PROFILE)) for name in ("validator", 0, 1, 2)]
    on_cpu, on_card = trainer("ann"), trainer("bob", listed={"profiles": (CARD,)})
    for_cards = replace(DRAWN, panel_pool=pool_of(2, CARD))
    assert why_not(on_cpu, DRAWN, judges) is why_not(on_card, for_cards, judges) is None
    assert "Exact replay is impossible" in why_not(on_card, DRAWN, judges)
    assert "Exact replay is impossible" in why_not(on_cpu, for_cards, judges)


def test_a_standby_must_replay_all_that_a_validator_with_a_card_can_hire():
    both = listing_of(volunteer("validator", profiles=(CARD, PROFILE)))
    on_cpu = listing_of(volunteer("spare"))
    assert str(CARD) in why_not_replayable(on_cpu, both, NOTICE, None, seated=False)
    assert why_not_replayable(on_cpu, both, NOTICE, POOL, seated=False) is None
    assert why_not_replayable(on_cpu, both, NOTICE, None, seated=True) is None
    assert why_not_replayable(both, on_cpu, NOTICE, None, seated=False) is None


def test_a_client_is_told_whom_profiles_keep_out_and_that_portable_would_not():
    def post(trainers, **settings):
        nodes = by_address(*ALIKE, server("bob"), server("cy"), *trainers)
        pool = portable_pool(2) if settings else POOL
        given = request_of(small_job()), prepared(**settings), [Judges(ALIKE[0].address, pool=pool)]
        return posting_for(*given, Conditions(nodes=nodes))

    own, others = trainer("ann", listed=PASSES), [trainer(n, listed=machine(n)) for n in "xy"]
    told = r'needs 2 trainer\(s\), and can hire 1.*cannot replay 2.*\(x\).*arithmetic="portable"'
    with pytest.warns(JobWarning, match=told):
        assert not post([own, *others]).ready
    assert post([own, *others], arithmetic="portable").ready
    assert post([own, trainer("dee"), *others]).ready


def test_a_job_that_ran_out_of_time_to_hire_says_so_too():
    nodes = by_address(*ALIKE, trainer("x", listed=machine("x")))
    job = job_for(NOTICE, [PipelineState(0, server=server("bob").address)], [])
    assert 'arithmetic="portable"' in why_unstaffed(job, nodes)
    assert why_unstaffed(job, by_address(*ALIKE)) is None
    failed = trainer("x", listed=machine("x") | {"portable": False})
    assert "portable" not in why_unstaffed(job, by_address(*ALIKE, failed))
