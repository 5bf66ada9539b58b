"""A mode that no user needs: each weight moves a fixed step the way that most pipelines took it."""

from tdml.core import Digest, Record
from tdml.core.tensors import pack
from tdml.judging.combiner import Combination, Combiner
from tdml.modes.base import Layout, Mode
from tdml.training.parts import Snapshot
from tdml.training.stage_round import StageRound
from tdml.training.updates import decode_part


class VoteConfig(Record, frozen=True):
    step: float


def vote(context, deliveries, sink) -> Digest:
    stores, parts = context.stores, []
    start = Snapshot.read(context.attempt.start_model, stores.models)
    for number, part in enumerate(context.spec.parts):
        updates = (each.update.parts[number] for each in deliveries.values())
        changes = [decode_part(part, digest, stores.artifacts, None) for digest in updates]
        weights = part.read(start.parts[number], stores.models)
        for name, weight in weights.items():
            weight += context.mode.config.step * sum(each[name].sign() for each in changes).sign()
        parts.append(sink.put(pack(weights)))
    return Snapshot(tuple(parts)).write(sink)


class VoteCombiner(Combiner):
    def combine(self, deliveries, losses, sink):
        model = self.executor.run(vote, self.context, deliveries, sink)
        return Combination(self.delivered_pipelines(deliveries), model)


class MajorityVote(Mode):
    label, settings = "the toy mode", frozenset({"mode", "audit_rate"})
    config_type, combiner_type = VoteConfig, VoteCombiner

    @classmethod
    def lay_out(cls, job, pipelines, servers):
        return Layout(pipelines, pipelines, VoteConfig(step=0.125))

    def work(self, task, device):
        return StageRound(task, device)
