"""Terms, nodes and jobs as the chain would hold them."""

from benchmarks.byzantine.arena import STAMP, wallet_of
from tdml.core import encode, units
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.protocol.metadata import Hardware, ListedProfile, Listing, Price
from tdml.protocol.state import JobState, JobStatus, NodeState
from tdml.protocol.terms import Role
from tdml.scheduling.asks import default_price
from tdml.scheduling.panels import pool_of
from tdml.scheduling.pricing import Pricing, draft_terms

ETHER = 10**18


def terms_for(budget=ETHER, audit_rate=0.1, bond=ETHER, contracts_version=1, **changes):
    choices = {
        "validator": wallet_of("validator").address,
        "panel": (),
        "allow": (),
        "spec": "00" * 32,
        "model": "00" * 32,
        "rounds": 2,
        "pipelines": 1,
        "max_trainers": 3,
        "round_timeout": 60,
        "hire_timeout": 60,
        "appeal_window": 60,
    } | changes
    money = {"budget": budget, "audit_rate": audit_rate, "bond": bond}
    draft = draft_terms(**choices)
    return Pricing(draft=draft, contracts_version=contracts_version, **money).dividing()


PROFILE = ListedProfile("2.13 abcdef", "cpu", "x86_64 AVX2")
PRICE = default_price(units.ETHER)
POOL = pool_of(EXECUTION_VERSIONS[-1], PROFILE)


def trainer(
    name,
    memory_bytes=2**34,
    gflops=10.0,
    stake=ETHER,
    versions=EXECUTION_VERSIONS,
    listed=(),
    **changes,
):
    """`listed` changes its listing."""
    hardware = Hardware("cpu", memory_bytes, 1, gflops)
    said = {"execution_versions": versions, "profiles": (PROFILE,), "price": PRICE}
    said |= {"serves": True} | dict(listed)
    listing = encode(Listing(b"", hardware, **said))
    fields = {"role": Role.TRAINER, "listing": listing, "registered": STAMP, "stake": stake}
    return NodeState(wallet_of(name).address, **fields | changes)


def server(name, **changes):
    return trainer(name, role=Role.SERVER, **changes)


def validator(name, **changes):
    return trainer(name, **{"role": Role.VALIDATOR, "admitted": True, "pools": (POOL,)} | changes)


def priced(times=1, **changes):
    """For `listed`: so many times the default price."""
    scaled = (int(each * times) for each in (PRICE.per_petaflop, PRICE.per_ether))
    return {"price": Price(*scaled, **changes)}


def by_address(*nodes):
    return {node.address: node for node in nodes}


def job_for(notice, pipelines, applicants, **changes):
    fields = {
        "id": 1,
        "client": wallet_of("client").address,
        "terms": terms_for(pipelines=len(pipelines)),
        "notice": encode(notice),
        "budget": ETHER,
        "reserve": 0,
        "status": JobStatus.HIRING,
        "deadline": 0,
        "model": "00" * 32,
        "posted": STAMP,
        "pipelines": tuple(pipelines),
        "applicants": {node.address: node.role for node in applicants},
    }
    return JobState(**fields | changes)
