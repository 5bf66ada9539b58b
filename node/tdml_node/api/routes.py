"""The routes under /v1. Each reads one read model, so an answer is true of one block.

Handlers are `async` though they never wait: they are brief, and a thread would cost more.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Annotated, TypeVar

from fastapi import FastAPI, Header, HTTPException, Path, Query, Response
from fastapi.responses import StreamingResponse

from tdml.protocol.state import JobState
from tdml.wallet import Address, parse_address
from tdml_node.api import job_views, queries, round_views, schemas, views
from tdml_node.api.feed import MAX_STREAMS, Feed, StaleCursorError
from tdml_node.api.indexer import Indexer
from tdml_node.api.read_model import ReadModel
from tdml_node.api.responses import answer, documented
from tdml_node.api.schemas import Page, Problem
from tdml_node.api.search import Search
from tdml_node.api.store import Filter

S = TypeVar("S")

JobPath = Annotated[int, Path(ge=1, le=queries.MAX_JOB, description="The job's number.")]
AddressPath = Annotated[str, Path(pattern=queries.ADDRESS, description="In any letter case.")]
LastEvent = Annotated[
    str | None, Header(pattern=queries.ENTRY_ID, description="As `cursor`, which it overrides.")
]

_MAX_MATCHES = 200
_INVALID = documented(422, Problem, "A parameter is malformed or unknown.")
_MISSING = documented(404, Problem, "The index holds no such thing.") | _INVALID


def add_job_routes(app: FastAPI, indexer: Indexer) -> None:
    def find(read_model: ReadModel, id: int) -> JobState:
        if id not in read_model.jobs:
            posted = f"{len(read_model.jobs)} were posted by block {read_model.block}"
            raise HTTPException(404, f"There is no job {id}: {posted}.")
        return read_model.jobs[id]

    @app.get(
        "/v1/overview", tags=["Network"], responses=documented(200, schemas.Overview, "The totals.")
    )
    async def overview() -> Response:
        """Counts and sums over the whole deployment."""
        return answer(views.overview(indexer.read_model))

    @app.get(
        "/v1/jobs", tags=["Jobs"], responses=documented(200, Page[schemas.Job], "Jobs.") | _INVALID
    )
    async def jobs(query: Annotated[queries.JobsQuery, Query()]) -> Response:
        """Jobs, newest first."""
        read_model = _selected(indexer, query.contract)
        search = _search(indexer, read_model, query)
        newest = int(query.cursor) - 1 if query.cursor else queries.MAX_JOB
        found = (
            (str(job.id), job)
            for job in _jobs_from(read_model, newest)
            if query.status in (None, job.status)
            and query.client in (None, job.client)
            and query.validator in (None, job.terms.validator, job.terms.standby or "")
            and search.finds_job(job)
        )
        return _page(found, query.limit, lambda job: job_views.job_summary(read_model, job))

    @app.get(
        "/v1/jobs/{id}",
        tags=["Jobs"],
        responses=documented(200, schemas.JobDetail, "The job.") | _MISSING,
    )
    async def job(id: JobPath, contract: Annotated[queries.Contract, Query()] = None) -> Response:
        """One job: its mode, terms, seats, penalties, appeals, rollbacks and settlement."""
        read_model = _selected(indexer, contract)
        return answer(job_views.job_detail(read_model, find(read_model, id)))

    @app.get(
        "/v1/jobs/{id}/rounds",
        tags=["Jobs"],
        responses=documented(200, Page[schemas.Round], "Attempts.") | _MISSING,
    )
    async def rounds(id: JobPath, query: Annotated[queries.RoundsQuery, Query()]) -> Response:
        """Every attempt at a round, with each seat's verdict, reason, wage and challenge."""
        job = find(_selected(indexer, query.contract), id)
        attempts, last = job.attempts, int(query.cursor) if query.cursor else None
        places = range(len(attempts))
        if query.order == "desc":
            places = places[query.offset : last][::-1]
        else:
            places = places[max(query.offset, 0 if last is None else last + 1) :]
        found = ((str(n), n) for n in places if query.round in (None, attempts[n].round))
        return _page(found, query.limit, lambda n: round_views.round_of(job, attempts[n], n))

    @app.get(
        "/v1/jobs/{id}/losses",
        tags=["Jobs"],
        responses=documented(200, Page[schemas.Loss], "The curve, in one page.") | _MISSING,
    )
    async def losses(id: JobPath, query: Annotated[queries.LossesQuery, Query()]) -> Response:
        """The loss after each round that advanced the model."""
        job = find(_selected(indexer, query.contract), id)
        return answer(Page(round_views.losses(job, query.points), None))


def add_node_routes(app: FastAPI, indexer: Indexer) -> None:
    @app.get(
        "/v1/nodes",
        tags=["Nodes"],
        responses=documented(200, schemas.NodePage, "Nodes.") | _INVALID,
    )
    async def nodes(query: Annotated[queries.NodesQuery, Query()]) -> Response:
        """Nodes, in the order in which they registered, with the totals of their money."""
        read_model, first = indexer.read_model, int(query.cursor) + 1 if query.cursor else 0
        named, money = _search(indexer, read_model, query).nodes(), views.money_in(read_model)
        matching = {
            place: node
            for place, node in enumerate(read_model.nodes.values())
            if query.role in (None, node.role) and node.address in named
        }
        found = ((str(place), node) for place, node in matching.items() if place >= first)
        taken, cursor = _take(found, query.limit)
        items = [views.node_of(read_model, node, money[node.address]) for node in taken]
        totals = views.total_of(money[node.address] for node in matching.values())
        return answer(schemas.NodePage(items, cursor, len(matching), totals))

    @app.get(
        "/v1/nodes/{address}",
        tags=["Nodes"],
        responses=documented(200, schemas.Node, "The node.") | _MISSING,
    )
    async def node(address: AddressPath) -> Response:
        """One node: its hardware, price, money and record of verdicts."""
        read_model, address = indexer.read_model, parse_address(address)
        if address not in read_model.nodes:
            cause = f"{address} had not registered as a node by block {read_model.block}."
            raise HTTPException(404, cause)
        money = views.money_in(read_model)[address]
        return answer(views.node_of(read_model, read_model.nodes[address], money))

    @app.get(
        "/v1/rewards",
        tags=["Nodes"],
        responses=documented(200, Page[schemas.Reward], "Lines.") | _INVALID,
    )
    async def rewards(query: Annotated[queries.RewardsQuery, Query()]) -> Response:
        """One line for each job and address that earned or was convicted in it, newest first."""
        read_model = _selected(indexer, query.contract)
        found = _claims(read_model, query, _search(indexer, read_model, query))
        return _page(found, query.limit, lambda claim: views.reward(read_model, *claim))


def add_ledger_routes(app: FastAPI, indexer: Indexer, feed: Feed) -> None:
    @app.get(
        "/v1/ledger",
        tags=["Ledger"],
        responses=documented(200, Page[schemas.Entry], "Entries.")
        | documented(409, Problem, "The cursor's entry is not on the chain, as after a reorg.")
        | _INVALID,
    )
    async def ledger(query: Annotated[queries.LedgerQuery, Query()]) -> Response:
        """Every event of the contracts."""
        only = Filter(query.kind, query.job, query.address, query.transaction)
        any_of = _search(indexer, indexer.read_model, query).filters(only)
        if len(any_of) > _MAX_MATCHES:
            cause = f"`q` matches over {_MAX_MATCHES} addresses and transactions. Give more digits."
            raise HTTPException(422, cause)
        try:
            return answer(
                feed.page(any_of, query.cursor, query.limit, newest=query.order == "desc")
            )
        except StaleCursorError as error:
            raise HTTPException(409, str(error)) from None

    @app.get(
        "/v1/stream",
        tags=["Ledger"],
        response_class=StreamingResponse,
        responses={200: {"description": "Events.", "content": {"text/event-stream": {}}}}
        | documented(429, Problem, "Too many streams are open.")
        | _INVALID,
    )
    async def stream(
        query: Annotated[queries.StreamQuery, Query()],
        last_event_id: LastEvent = None,
    ) -> Response:
        """Server-sent events: `entry` for each new entry, `status` when health changes and at
        least every 5 seconds, and `reset` when the chain has dropped an entry that was sent.
        `Last-Event-ID` resumes."""
        if feed.streams >= MAX_STREAMS:
            raise HTTPException(429, f"{MAX_STREAMS} streams are open. Poll /v1/ledger instead.")
        only, unbuffered = Filter(query.kind, query.job, query.address), {"X-Accel-Buffering": "no"}
        events = feed.stream(only, last_event_id or query.cursor)
        return StreamingResponse(events, media_type="text/event-stream", headers=unbuffered)


def _selected(indexer: Indexer, contract: Address | None) -> ReadModel:
    read_model = indexer.read_model
    if contract is None:
        return read_model
    if contract not in read_model.parts:
        known = ", ".join(read_model.parts)
        raise HTTPException(404, f"{contract} is no deployment of this network. It has {known}.")
    return read_model.parts[contract]


def _search(indexer: Indexer, read_model: ReadModel, query: queries.Searched) -> Search:
    return Search(query.q, read_model, indexer.store.in_transactions)


def _page(found: Iterable[tuple[str, S]], limit: int, view: Callable[[S], object]) -> Response:
    items, cursor = _take(found, limit)
    return answer(Page([view(item) for item in items], cursor))


def _take(found: Iterable[tuple[str, S]], limit: int) -> tuple[list[S], str | None]:
    """`found` pairs each item with the cursor that goes on after it."""
    taken = list(islice(found, limit + 1))
    return [item for _, item in taken[:limit]], taken[limit - 1][0] if len(taken) > limit else None


def _jobs_from(read_model: ReadModel, newest: int) -> Iterator[JobState]:
    """A deployment that follows another has gaps in its numbers."""
    jobs = read_model.jobs
    return (jobs[id] for id in range(min(newest, max(jobs, default=0)), 0, -1) if id in jobs)


def _claims(
    read_model: ReadModel, query: queries.RewardsQuery, search: Search
) -> Iterator[tuple[str, tuple[JobState, Address]]]:
    last_job, last_place = map(int, (query.cursor or f"{queries.MAX_JOB}-0").split("-"))
    for job in _jobs_from(read_model, min(last_job, query.job or last_job)):
        if query.job not in (None, job.id):
            return
        claims = read_model.provenance[job.id].claims
        if query.address is not None and query.address not in claims:
            continue
        for place, address in enumerate(claims):
            if (
                (job.id != last_job or place > last_place)
                and query.address in (None, address)
                and query.status in (None, views.reward_status(job, address))
                and search.finds_claim(job, address)
            ):
                yield f"{job.id}-{place}", (job, address)
