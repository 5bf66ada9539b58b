"""What to change when the nodes would refuse a job, in settings that its mode really has."""

from dataclasses import dataclass, replace

from tdml.modes import mode_of
from tdml.protocol.terms import Role
from tdml_client.preparation import Prepared

_PLAN = "See `tdml plan`."
_SPARSE = 'use compression="sparse" and audit="rounds"'
_LARGER_VALIDATOR = "name a validator with more disk"


@dataclass(frozen=True)
class Advice:
    """The defaults are for a training job."""

    trainer_disk: str = f"Raise stages or pipelines, or {_SPARSE}. {_PLAN}"
    server_disk: str | None = None
    """If it is not the trainers'."""
    validator_disk: str = f"Lower rounds, or {_SPARSE}. {_PLAN}"
    bond: str = "Raise bond or audit_rate, or leave bond out."
    replay_memory: str = "Raise stages or micro_batches, or name a panel that the nodes trust."
    panel: str = (
        "Leave panel out, and choose a validator and a standby that leave three volunteers to "
        "draw one from."
    )
    pay: str = "Raise budget."
    timeouts: str = (
        "Lower its timeouts. The deadline for judging a round is round_timeout * (pipelines + 4)."
    )

    def less_disk(self, role: Role) -> str:
        return (self.server_disk if role is Role.SERVER else None) or self.trainer_disk

    def way_out(self, reason: str) -> str:
        """For one of `Admission`'s reasons, with a space in front. Empty if there is none."""
        by_words = {
            "no work": self.bond,
            "whole rounds": "Leave audit out.",
            "--trusted-panel": "Name a panel of validators that it trusts.",
            "--disk": self.validator_disk,
            "stands behind": "Leave the dearest nodes out with allow, or name a dearer validator.",
            "panel runs portable": "Name other validators in panel, or leave it out.",
            "known-answer": "Name another, or leave the choice.",
            "hear an appeal": self.replay_memory,
            "panel": self.panel,
            " a round": self.pay,
            " a window": self.pay,
        }
        return next((f" {advice}" for words, advice in by_words.items() if words in reason), "")


_SERVICE = Advice(
    trainer_disk="Raise stages.",
    validator_disk=f"Lower batch_size, or {_LARGER_VALIDATOR}.",
    bond="Raise bond, or leave it out.",
    replay_memory="Raise stages or lower batch_size, or name a panel that the nodes trust.",
    panel="Leave panel out, and choose a validator that leaves three volunteers to draw one from.",
    pay="Raise budget, or lower duration or max_replicas.",
    timeouts="Lower window, hire_timeout or appeal_window.",
)


def advice_for(prepared: Prepared) -> Advice:
    if prepared.notice.service:
        return _SERVICE
    mode = mode_of(prepared.spec)
    uncompressed = Advice(validator_disk=f"Lower rounds, or {_LARGER_VALIDATOR}. {_PLAN}")
    if mode.placement.servers_compute:
        return replace(
            uncompressed,
            trainer_disk=f"Lower steps_per_round. {_PLAN}",
            server_disk=f"Raise servers. {_PLAN}",
        )
    if mode.private_rows:
        return replace(uncompressed, trainer_disk=f"Train fewer of the model's weights. {_PLAN}")
    if prepared.spec.program.train is None:
        return Advice(
            trainer_disk=f"Raise stages or pipelines. {_PLAN}",
            validator_disk=f"Send fewer rows in one job, or {_LARGER_VALIDATOR}.",
        )
    return Advice()
