"""A job's pipelines, and who sits in them."""

from functools import cached_property

from tdml.core import Record
from tdml.protocol.commitment import SERVER_STAGE
from tdml.protocol.terms import Role
from tdml.wallet import Address


class Seat(Record, frozen=True):
    address: Address
    pipeline: int
    stage: int
    """`SERVER_STAGE` for the server."""

    @property
    def role(self) -> Role:
        return Role.SERVER if self.stage == SERVER_STAGE else Role.TRAINER


class PipelineState(Record, frozen=True, dict=True):
    index: int
    server: Address | None = None
    requested: bool = False
    """The server has asked for trainers, and has not staffed the pipeline since."""
    trainers: tuple[Address | None, ...] = ()
    """In stage order, with None for a vacancy."""
    shares_bps: tuple[int, ...] = ()
    plan: bytes = b""

    @property
    def staffed(self) -> bool:
        return self.server is not None and bool(self.trainers) and None not in self.trainers

    @cached_property
    def seats(self) -> tuple[Seat, ...]:
        """The filled seats, the server's first."""
        stages = [(SERVER_STAGE, self.server), *enumerate(self.trainers)]
        return tuple(Seat(who, self.index, stage) for stage, who in stages if who is not None)


def seat_in(pipelines: tuple[PipelineState, ...], address: Address) -> Seat | None:
    for pipeline in pipelines:
        if address == pipeline.server or address in pipeline.trainers:
            return next(seat for seat in pipeline.seats if seat.address == address)
    return None
