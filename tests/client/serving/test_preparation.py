"""What `client.serve` makes of a model, and what it refuses, before anything is paid."""

import re
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn
from torch.utils.data import DataLoader

from tdml.core import FormatError
from tdml.core.blobs import MemoryBlobs
from tdml.core.tensors import pack, unpack
from tdml.protocol.metadata import Notice
from tdml.protocol.state import PipelineState
from tdml.protocol.terms import BPS, Role
from tdml.scheduling.admission import Admission
from tdml.scheduling.asks import Position
from tdml.scheduling.validation import validate_spec
from tdml.scheduling.workload import workloads_of
from tdml.services.job_vaults import FOLDS, MODELS
from tdml.serving.inference import ServedStage, stage_tensors
from tdml.serving.signature import Signature
from tdml.training.parts import Snapshot, read_parts
from tdml_client import Job, JobError, JobWarning
from tdml_client.judges import Judges
from tdml_client.posting import posting_for
from tdml_client.posting_records import Conditions
from tdml_client.preparation import Target, prepare
from tdml_client.serving.preparation import prepare_service
from tdml_client.serving.served_model import ServedModel
from tdml_client.serving.settings import ServiceSettings
from tdml_client.staffing import Staff
from tdml_client.terms import request_of
from tests.end_to_end.jobs import blobs, small_model
from tests.scheduling.postings import (
    POOL,
    PRICE,
    by_address,
    job_for,
    priced,
    server,
    trainer,
    validator,
)

JUDGES = [validator(n, stake=100 * 10**18) for n in range(4)]
SERVERS = [server(("server", n)) for n in range(4)]
TRAINERS = [trainer(("trainer", n)) for n in range(4)]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4), function

    def forward(self, rows):
        return self.function(self.layer(rows))


@cache
def small():
    return ServedModel.of_module(small_model(), blobs(2)[0])


def offered(model=None, replicas=2, trainers=TRAINERS, judges=JUDGES, servers=SERVERS, **given):
    settings, vaults = ServiceSettings.of(nn.Module(), replicas, given), defaultdict(MemoryBlobs)
    conditions = Conditions(nodes=by_address(*judges, *servers, *trainers))

    def posting_of(prepared):
        options = [Judges(JUDGES[0].address, pool=POOL)]
        return posting_for(request_of(settings.job), prepared, options, conditions)

    staff = Staff(2, True, servers, trainers)
    made = prepare_service(model or small(), settings, staff, vaults.__getitem__, posting_of)
    posting, spec = posting_of(made.prepared), made.prepared.spec
    validate_spec(spec, posting.terms, posting.notice)

    def admission(terms=posting.terms, contracts_version=2):
        state = {"terms": terms, "contracts_version": contracts_version}
        job = job_for(posting.notice, [PipelineState(0)], [], **state)
        return Admission(job, posting.notice, conditions.nodes)

    def answer(**columns):
        cuts = (spec.blocks[-1].stop,)
        tensors = stage_tensors(spec, cuts, 0, posting.terms.model, vaults[MODELS])
        rows = len(next(iter(columns.values())))
        packed = ServedStage(spec, cuts, 0, tensors).run(1, rows, b"".join(pack(columns)))
        return unpack(packed, Signature.of(spec).outputs_for(rows))

    return SimpleNamespace(
        made=made, spec=spec, admission=admission, answer=answer, **vars(posting)
    )


def test_a_model_is_served_in_eval_mode_with_all_its_outputs_under_their_own_names():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
            self.table = nn.Embedding(9, 3)

        def forward(self, rows, ids):
            scores, looked_up = self.net(rows), self.table(ids)
            return {"scores": scores, "loss": scores.sum(), "more": (looked_up, scores.argmax(1))}

    model, rows, ids = Pair(), torch.randn(5, 4), torch.randint(9, (5, 2))
    served = ServedModel.of_module(model, (rows[:1], ids[:1]))
    assert model.training
    found, due = offered(served).answer(input_0=rows, input_1=ids), model.eval()(rows, ids)
    named = {"scores": due["scores"], "more_0": due["more"][0], "more_1": due["more"][1]}
    torch.testing.assert_close(found, named)

    chosen = offered(served, outputs=["more_0"]).spec
    assert list(Signature.of(chosen).outputs) == ["more_0"]
    assert [each.name for each in chosen.program.tensors] == ["table.weight"]
    with pytest.raises(JobError, match=r"no output 'logits'. It has: scores, more_0"):
        offered(served, outputs="logits")


@pytest.mark.exhaustive
def test_a_hugging_face_model_takes_its_tokenizers_columns_and_gives_its_fields():
    from transformers import BatchEncoding, BertConfig, BertModel

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    model = BertModel(BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)).eval()
    mask = (torch.arange(8) < torch.tensor([[8], [5], [3]])).long()
    batch = {"input_ids": torch.randint(50, (3, 8)), "attention_mask": mask}
    served = ServedModel.of_module(model, BatchEncoding(batch))
    found = offered(served, stages=2).answer(**batch)
    torch.testing.assert_close(found, dict(model(**batch)))


@pytest.mark.exhaustive
def test_a_jobs_model_is_served_without_its_labels_and_at_its_longest_length():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 2)

        def forward(self, ids):
            return self.head(self.table(ids).sum(1) / ids.shape[1])

    model, vaults = Pooled(), defaultdict(MemoryBlobs)
    batches = [(torch.randint(9, (4, length)), torch.randint(2, (4,))) for length in (3, 7, 5)]
    train, validation = (DataLoader(each, batch_size=None) for each in (batches, batches[:1]))
    job = Job(model, train=train, validation=validation, loss=F.cross_entropy, epochs=1)
    spec = (made := prepare(job, Target(1), vaults.__getitem__)).spec
    downloads = SimpleNamespace(
        spec=spec,
        job_id=1,
        validation_rows=lambda: vaults[FOLDS],
        tensors=lambda d: dict(
            read_parts(spec.parts, Snapshot.read(d, vaults[MODELS]), vaults[MODELS])
        ),
    )
    ids = batches[1][0]
    found = offered(ServedModel.of_job(downloads, made.model_digest)).answer(input=ids)
    torch.testing.assert_close(found, {"output": model(ids)})


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows + 0.01 * rows.mean(0),
        lambda rows: (rows + 100 * rows.cumsum(0).flip(1)).argsort(1),
        lambda rows: F.dropout(rows - rows.mean(0), 0.1),
        lambda rows: rows / rows.shape[0],
    ],
    ids=["slightly", "in integers", "behind random numbers", "by their number"],
)
def test_rows_that_affect_one_another_are_refused_even_if_the_example_is_zeros(function):
    with pytest.raises(JobError, match="depends on the other rows"):
        offered(ServedModel.of_module(Calling(function), torch.zeros(1, 4)))


def test_an_output_that_is_not_by_row_is_named_and_can_be_left_out():
    served = ServedModel.of_module(Calling(lambda rows: (rows, rows.T)), torch.randn(2, 4))
    with pytest.raises(JobError, match=r"'output_1' has the shape \[4, 3\]"):
        offered(served)
    assert list(Signature.of(offered(served, outputs=["output_0"]).spec).outputs) == ["output_0"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"standby": True}, "no setting 'standby'"),
        ({"job": 1}, "no setting 'job'"),
        ({"max_replicas": 1}, "max_replicas is 1"),
        ({"audit_rate": 0}, "audit_rate is 0"),
        ({"batch_size": 1000}, "batch_size is 1000"),
        ({"duration": "soon"}, "duration: 'soon'"),
        ({"token": ""}, "token must be text"),
        ({"outputs": []}, "outputs must name"),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused_by_name(given, cause):
    with pytest.raises(JobError, match=cause):
        ServiceSettings.of(nn.Module(), 2, given)


@pytest.mark.filterwarnings("error::tdml.core.JobWarning")
@pytest.mark.parametrize("stages", [1, 2])
def test_every_role_finds_the_default_terms_worth_taking(stages):
    service = offered(stages=stages)
    assert [service.admission().why_not(n) for n in (JUDGES[0], *SERVERS, *TRAINERS)] == [None] * 9
    assert service.notice.work == workloads_of(service.spec, service.notice, 4)
    assert service.terms.min_budget <= service.budget and service.staffed and service.backed
    assert service.terms.judge_timeout > 2 * service.notice.service.window_seconds


def test_a_replicas_ask_covers_its_costs_when_idle_and_at_full_load():
    asks = offered(rows_per_second=1e6).admission().asks
    idle = replace(asks.work, trainers=type(asks.work.trainers)())
    standing = type(asks)(asks.terms, asks.stages, idle, asks.gas_price, asks.service)
    ask, certain_bps = asks.ask(PRICE, Position.TRAINERS), BPS - asks.terms.metered_bps
    assert ask * certain_bps // BPS >= standing.cost(PRICE, Position.TRAINERS) > 0
    assert 1 <= ask / asks.cost(PRICE, Position.TRAINERS) < 1.2


def test_nodes_refuse_a_service_that_is_unsound():
    service = offered()
    terms, node = service.terms, TRAINERS[0]
    cheap = replace(terms, bond=terms.pipeline_wage - 1)
    assert "gain by doing no work" in service.admission(cheap).why_not(node)
    assert "shorter than its window" in service.admission(replace(terms, round_timeout=59)).why_not(
        node
    )
    assert "version 1" in service.admission(contracts_version=1).why_not(node)
    unable = trainer("unable", listed={"serves": False})
    assert "no part in services" in service.admission().why_not(unable)
    with pytest.raises(FormatError, match="notice that does not suit its mode"):
        validate_spec(service.spec, terms, replace(service.notice, service=None))


def test_a_node_of_the_first_release_cannot_read_a_services_notice():
    notice = offered().notice
    first = Notice(**{name: getattr(notice, name) for name in Notice.__struct_fields__[:8]})
    assert first.format_version() == 1
    assert replace(first, service=notice.service).format_version() == 2


def test_a_service_lasts_as_long_as_its_budget_and_its_validators_stake_allow():
    assert offered(budget="50 ether").made.seconds == 24 * 3600
    assert 600 < offered(budget="0.5 ether").made.seconds < 24 * 3600
    poor = [validator(n) for n in range(4)]
    assert offered(budget="50 ether", judges=poor).backed
    with pytest.raises(JobError, match=r"the nodes ask .* a lower duration"):
        offered(budget="0.5 ether", duration="24h")


def test_too_few_nodes_are_a_warning_and_none_an_error():
    with pytest.warns(JobWarning, match="starts with 1 of its 2 replicas"):
        assert offered(trainers=TRAINERS[:1]).takers[Role.TRAINER] == 1
    with pytest.raises(JobError, match=r"a server and 2 trainer.*Nothing was paid"):
        offered(trainers=TRAINERS[:1], stages=2)


@pytest.mark.parametrize(
    ("example", "read"),
    [
        (torch.ones(8), r"8 row\(s\) of the shape \[\]"),
        ((torch.ones(2, 8), torch.ones(2)), r"2 row\(s\) of the shape \[8\] and \[\]"),
    ],
    ids=["a bare row", "with labels"],
)
def test_an_example_that_the_model_fails_on_is_told_how_it_was_read(example, read):
    with pytest.raises(JobError, match=rf"{read}.*without labels.*row\[None\]"):
        ServedModel.of_module(nn.Linear(8, 3), example)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"budget": "5 wei"}, "for the service.*duration"),
        ({"budget": "1000 wei", "listed": priced(any_budget=True)}, "windows and 4 replicas"),
        ({"bond": "1 wei"}, "Raise bond, or leave it out"),
        ({"listed": {"disk_bytes": 1}}, "disk for the service"),
        ({"window": "1d", "appeal_window": 40 * 24 * 3600}, "Lower window"),
    ],
)
def test_a_service_is_advised_in_its_own_words(given, words):
    nodes = {}
    if listed := given.pop("listed", None):
        nodes["servers"] = [server(("server", n), listed=listed) for n in range(4)]
        nodes["trainers"] = [trainer(("trainer", n), listed=listed) for n in range(4)]
        nodes["judges"] = [validator(n, listed=listed) for n in range(4)]
    with pytest.raises(JobError, match=words) as refusal:
        offered(**nodes, **given)
    assert not re.search("rounds|pipelines|audit_rate|compression|tdml plan", str(refusal.value))
