"""The network's totals, nodes and rewards, as pure functions of the read model."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import asdict

from tdml.chain.ledger import Totals
from tdml.protocol import state
from tdml.protocol.metadata import Price, listing_of
from tdml.protocol.state import JobState, JobStatus
from tdml.protocol.summary.costs import forfeited, pending_in
from tdml.protocol.terms import Role, Verdict
from tdml.wallet import Address
from tdml_node.api import schemas
from tdml_node.api.conversions import hardware_of, source_if, view
from tdml_node.api.entries import KINDS, source
from tdml_node.api.path_prefix import link
from tdml_node.api.read_model import ReadModel
from tdml_node.observability.earnings import Money, money_by_address


def overview(read_model: ReadModel) -> schemas.Overview:
    jobs = [job for part in read_model.parts.values() for job in part.jobs.values()]
    nodes = read_model.nodes.values()
    statuses, roles = Counter(job.status for job in jobs), Counter(node.role for node in nodes)
    money = money_in(read_model)
    totals = total_of(money[node.address] for node in nodes)
    return schemas.Overview(
        jobs={status.value: statuses[status] for status in JobStatus},
        nodes={role.value: roles[role] for role in Role},
        events={kind: read_model.events.get(kind, 0) for kind in KINDS},
        staked=totals.staked,
        escrow=str(sum(job.budget for job in jobs if job.settled is None)),
        paid=totals.earned,
        earned=totals.earned,
        pending=totals.pending,
        withdrawable=totals.withdrawable,
        slashed=totals.slashed,
        burnt=str(read_model.burnt),
    )


def money_in(read_model: ReadModel) -> Mapping[Address, Money]:
    return money_by_address(read_model.parts.values())


def total_of(moneys: Iterable[Money]) -> schemas.Money:
    total: Counter[str] = Counter()
    for money in moneys:
        total.update(asdict(money))
    total["staked"], total["withdrawable"] = total["stake"], total["balance"]
    return schemas.Money(*(str(total[name]) for name in schemas.Money.__struct_fields__))


def node_of(read_model: ReadModel, node: state.NodeState, money: Money) -> schemas.Node:
    listing, totals = listing_of(node), read_model.totals.get(node.address) or Totals()
    return view(
        schemas.Node,
        node,
        hardware=hardware_of(node),
        portable=bool(listing and listing.portable),
        endpoint=(listing.endpoint or None) if listing else None,
        price=_price(listing.price) if listing and listing.price else None,
        serves=bool(listing and listing.serves),
        **asdict(total_of([money])),
        paid=str(money.earned),
        verdicts={verdict.value: totals.verdicts[verdict] for verdict in Verdict},
        funds_changed=source_if(totals.funds_changed),
        rewards=link(f"/v1/rewards?address={node.address}"),
    )


def reward_status(job: JobState, address: Address) -> schemas.RewardStatus:
    if forfeited(job, address):
        return "forfeited"
    return "paid" if job.settled else "accruing"


def reward(read_model: ReadModel, job: JobState, address: Address) -> schemas.Reward:
    claim = read_model.provenance[job.id].claims[address]
    bond = job.terms.validator_bond if claim.role is Role.VALIDATOR else job.terms.bond
    return schemas.Reward(
        job=job.id,
        contract=read_model.provenance[job.id].contract,
        address=address,
        role=claim.role,
        status=reward_status(job, address),
        settled=job.settled is not None,
        earned=str(job.earned.get(address, 0)),
        pending=str(pending_in(job, address)),
        paid=str(job.payouts.get(address, 0)),
        compensation=str(job.compensation.get(address, 0)),
        bond_at_risk=str(bond if address in job.convicted and not job.settled else 0),
        slashed=str(job.slashed.get(address, 0)),
        source=source(job.settled or claim.changed),
    )


def _price(price: Price) -> schemas.Price:
    amounts = {
        name: str(getattr(price, name)) for name in ("per_petaflop", "per_ether", "min_wage")
    }
    return view(schemas.Price, price, **amounts)
