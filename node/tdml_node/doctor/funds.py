"""Checks of a node's money: what a start needs, gas, the ceiling on fees, and stake."""

from tdml.chain.sender import InsufficientFundsError
from tdml.chain.sending.fees import Market, ceiling_of, suggested_tip, why_held
from tdml.core.units import format_wei
from tdml.protocol.state import JobState, JobStatus
from tdml.protocol.terms import Role
from tdml.scheduling.admission import stake_for
from tdml.scheduling.asks import Position, gas_by_position
from tdml_node.doctor.report import Report, Status
from tdml_node.doctor.subject import Subject
from tdml_node.runtime.applications import is_open
from tdml_node.runtime.host import stakes_due
from tdml_node.runtime.node_terms import why_gas_too_dear
from tdml_node.runtime.registration import check_funds

_PIPELINES = 4
_ENOUGH_ROUNDS, _ENOUGH_JOBS = 100, 10
_POSITIONS = {
    Role.TRAINER: Position.TRAINERS,
    Role.SERVER: Position.SERVER,
    Role.VALIDATOR: Position.VALIDATOR,
}


def check_fee_ceiling(report: Report, subject: Subject) -> None:
    connection = subject.contracts.connection
    head = connection.request("eth_getBlockByNumber", ["latest", False])
    market, ceiling = Market.of(connection, head, suggested_tip(connection)), ceiling_of(connection)
    price = format_wei(market.base_wei + market.tip_wei)
    text = f"Gas costs {price}, and the ceiling on fees is {format_wei(ceiling)}."
    if market.base_wei > ceiling:
        cause, _, way_out = why_held(market, ceiling).partition(". ")
        report.fail("funds.ceiling", f"{cause}.", way_out)
    elif risk := why_gas_too_dear(connection.gas_price(), ceiling):
        way_out = "Raise --max-fee, or wait for gas to fall."
        report.warn("funds.ceiling", f"{text} It takes no new job: {risk}.", way_out)
    else:
        report.ok("funds.ceiling", text)


def check_gas(report: Report, subject: Subject) -> None:
    address, contracts = subject.address, subject.contracts
    held = [state.stake if state else None for state in subject.states]
    if address is None:
        return report.skip("funds.gas", "it has no key")
    if contracts.has_play_money and held[-1] is None:
        return report.ok("funds.gas", "It helps itself to play money when it registers.")
    top_up = 0
    if not (subject.running or contracts.has_play_money):
        due = stakes_due(subject.settings.stake, held, play_money=False)[-1]
        top_up = max(0, due - (held[-1] or 0))
        try:
            check_funds(contracts, address, top_up)
        except InsufficientFundsError as error:
            way_out, _, cause = str(error).partition(": ")
            return report.fail("funds.gas", f"It cannot start: {cause}", f"{way_out}.")
    wei = contracts.connection.balance(address) - (0 if contracts.token else top_up)
    price = max(1, contracts.connection.gas_price())
    once, each_round = gas_by_position(_PIPELINES, 1)[_POSITIONS[subject.settings.role]]
    if each_round:
        count, enough = max(0, wei // price - once) // each_round, _ENOUGH_ROUNDS
        lasts = f"{count:,} rounds of a job of {_PIPELINES} pipelines"
        wanted = (once + enough * each_round) * price
    else:
        count, enough = wei // price // once, _ENOUGH_JOBS
        lasts, wanted = f"{count:,} jobs of any number of rounds", enough * once * price
    text = f"It has {format_wei(wei)} for gas. At {format_wei(price)}, that is about {lasts}."
    if count >= enough:
        return report.ok("funds.gas", text)
    way_out = (
        f"Send {format_wei(wanted - wei)} or more to {address}. A node that cannot pay to answer "
        "a challenge loses its bond."
    )
    return report.add("funds.gas", Status.WARNING if count else Status.FAILED, text, way_out)


def check_stake(report: Report, subject: Subject) -> None:
    role, money = subject.settings.role, subject.contracts.currency.format
    states = dict(zip(subject.ledgers, subject.states, strict=True))
    staked_anywhere = any(state and state.stake for state in states.values())

    def wants_a_bond(job: JobState) -> bool:
        if role is Role.VALIDATOR:
            named = subject.address in (job.validator, job.standby)
            return named and job.status is JobStatus.POSTED and subject.address not in job.bonded
        return is_open(job, role, subject.now) and not job.seat(subject.address or "")

    for contracts, state in states.items():
        jobs = filter(wants_a_bond, subject.ledgers[contracts].jobs.values())
        bonds = [stake_for(role, job) for job in jobs]
        if state is None or not (bonds or contracts is subject.contracts):
            continue
        where = f" on version {contracts.version}" * (len(states) > 1)
        version = f" --contracts-version {contracts.version}" * (len(states) > 1)
        way_out = f"Run `tdml-node account stake AMOUNT --role {role}{version}`, or raise --stake."
        text = f"It has {money(state.stake)} staked{where}, {money(state.free_stake)} of it free."
        if not state.stake:
            status = Status.WARNING if staked_anywhere else Status.FAILED
            report.add("funds.stake", status, f"It has no stake{where}, and gets no job.", way_out)
        elif short := [bond for bond in bonds if bond > state.free_stake]:
            lack = f"{len(short)} of {len(bonds)} open jobs need more, up to {money(max(short))}."
            report.warn("funds.stake", f"{text} {lack}", way_out)
        else:
            report.ok("funds.stake", text + " That covers the bond of any open job." * bool(bonds))
