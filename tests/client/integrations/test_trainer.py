"""`Job.from_trainer` gives the weights of `trainer.train()`, or says why not."""

import copy
import dataclasses
import warnings

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from tdml.arithmetic.portable.kernel import only_backends
from tdml_client import Job, JobError, JobWarning
from tdml_client.following.metrics import Metrics
from tdml_client.integrations.huggingface import review
from tests.training.harness import Trial, largest_gap

pytestmark = [
    pytest.mark.filterwarnings("error::tdml.core.JobWarning"),
    pytest.mark.usefixtures("in_empty_folder"),
]
WORDS = 16


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Tagger(nn.Module):
    """A label for each token, some of them masked. It is far quicker to trace than a real model."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.config = hf.PretrainedConfig()
        self.embed, self.norm = nn.Embedding(WORDS, 8), nn.LayerNorm(8)
        self.drop, self.head = nn.Dropout(0.0), nn.Linear(8, WORDS)

    def get_input_embeddings(self):
        return self.embed

    def forward(self, input_ids, labels=None):
        logits = self.head(self.drop(self.norm(self.embed(input_ids))))
        if labels is None:
            return {"logits": logits}
        return {"loss": F.cross_entropy(logits.transpose(1, 2), labels), "logits": logits}


class IgnoresItems(Tagger):
    def forward(self, input_ids, labels=None, **kwargs):
        return super().forward(input_ids, labels)


def rows(count, seed=0):
    random = np.random.default_rng(seed)
    made = [random.integers(1, WORDS, random.integers(3, 7)).tolist() for _ in range(count)]
    return [{"input_ids": ids, "labels": [-100, *ids[1:]], "text": "unused"} for ids in made]


def collate(items):
    def padded(name, value):
        return pad_sequence([torch.tensor(each[name]) for each in items], True, value)

    assert "text" not in items[0]
    return {"input_ids": padded("input_ids", 0), "labels": padded("labels", -100)}


def masking(items):
    batch = collate(items)
    keep = (torch.rand(batch["input_ids"].shape) > 0.3) & (np.random.rand() > 0.1)
    return batch | {"input_ids": batch["input_ids"] * keep}


def trainer_for(model=Tagger, kind=hf.Trainer, args_kind=hf.TrainingArguments, **given):
    fields = {each.name for each in dataclasses.fields(args_kind)}
    settings = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "learning_rate": 0.02}
    settings |= {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "adam_epsilon": 1e-4}
    args = args_kind(**settings | {k: v for k, v in given.items() if k in fields})
    parts = {"train_dataset": rows(18), "eval_dataset": rows(10, 1), "data_collator": collate}
    parts |= {k: v for k, v in given.items() if k not in fields}
    model = model() if callable(model) and not isinstance(model, nn.Module) else model
    return kind(model, args, **parts)


def assert_trains_alike(trainer, tolerance=2e-5, **settings):
    job = Job.from_trainer(trainer, **settings)
    trial, before = Trial(job), copy.deepcopy(job.model.state_dict())
    trained = trial.train()
    trainer.train()
    assert trial.spec.recipe.total_steps == trainer.state.global_step
    assert largest_gap(before, trained) > max(10 * tolerance, 1e-3)
    assert largest_gap(trainer.model.state_dict(), trained) < tolerance
    return trial


def by_items(outputs, labels, num_items_in_batch):
    logits = outputs["logits"].transpose(1, 2)
    return F.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


@dataclasses.dataclass
class DistillingArguments(hf.TrainingArguments):
    alpha: float = 0.0


class Distilling(hf.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = nn.Embedding(WORDS, WORDS).requires_grad_(False)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        apart = F.mse_loss(outputs["logits"], self.teacher(inputs["input_ids"]))
        loss = outputs["loss"] + self.args.alpha * apart
        if self.state.global_step % 50 == 0:
            self.log({"apart": apart.item()})
        return (loss, outputs) if return_outputs else loss

    def create_optimizer(self):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.3, momentum=0.5)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (
            each | {"input_ids": each["input_ids"][:3], "labels": each["labels"][:3]}
            for each in rows(10)
        )


SUMMING = {
    "gradient_accumulation_steps": 3,
    "optim": "sgd",
    "learning_rate": 0.3,
    "max_grad_norm": 0,
}
CASES = {
    "defaults": lambda: {"train_dataset": datasets.Dataset.from_list(rows(18))},
    "decay and warm-up": lambda: {
        "weight_decay": 0.5,
        "warmup_steps": 0.3,
        "lr_scheduler_type": "cosine",
        "seed": 5,
        "num_train_epochs": 1.5,
        "max_grad_norm": 0.2,
        "adam_beta1": 0.7,
        "data_seed": 9,
    },
    "mean of means": lambda: SUMMING | {"max_steps": 5},
    "sum of means": lambda: SUMMING | {"model": IgnoresItems},
    "by items": lambda: SUMMING | {"compute_loss_func": by_items},
    "smoothing": lambda: SUMMING | {"label_smoothing_factor": 0.2, "model": IgnoresItems},
    "subclass": lambda: {"kind": Distilling, "args_kind": DistillingArguments, "alpha": 0.5},
    "random collator": lambda: {
        "data_collator": masking,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "eval_on_start": True,
        "gradient_accumulation_steps": 2,
    },
    "by length": lambda: {
        "train_sampling_strategy": "group_by_length",
        "eval_strategy": "epoch",
        "dataloader_drop_last": True,
    },
    "model_init": lambda: {"model": None, "model_init": lambda: Tagger(), "data_collator": masking},
    "stream": lambda: {"train_dataset": Stream(), "max_steps": 5, "gradient_accumulation_steps": 2},
}


@pytest.mark.parametrize("name", CASES)
def test_the_job_gives_the_trainers_weights(name):
    assert_trains_alike(trainer_for(**CASES[name]()))


def test_a_portable_job_stays_near_the_trainers_weights():
    with only_backends(()):
        trial = assert_trains_alike(trainer_for(), tolerance=1e-3, arithmetic="portable")
    assert trial.prepared.notice.arithmetic == "portable"


def test_a_loss_function_that_reads_the_users_own_trainer_is_not_frozen_at_its_first_step():
    def annealed(outputs, labels, num_items_in_batch):
        return by_items(outputs, labels, num_items_in_batch) * min(1, trainer.state.global_step / 4)

    trainer = trainer_for(compute_loss_func=annealed)
    with pytest.raises(JobError, match="global_step"):
        Trial(Job.from_trainer(trainer))


def test_fp16_and_a_partial_optimizer_are_named():
    optimizer = torch.optim.SGD((model := Tagger()).head.parameters())
    trainer = trainer_for(model, optimizers=(optimizer, None))
    trainer.args.fp16 = True
    with pytest.warns(JobWarning, match="fp16"), pytest.warns(JobWarning, match="embed.weight"):
        Job.from_trainer(trainer)


def test_a_portable_job_refuses_bf16_by_the_trainers_own_setting():
    with pytest.raises(JobError, match=r"The Trainer has bf16=True.* Set bf16=False"):
        Job.from_trainer(trainer_for(bf16=True), arithmetic="portable")
    with only_backends(()):
        assert Trial(
            Job.from_trainer(trainer_for(), arithmetic="portable")
        ).spec.arithmetic.portable


def test_bf16_is_as_the_trainers():
    trial = assert_trains_alike(trainer_for(bf16=True), tolerance=1e-4)
    exact = trainer_for()
    exact.train()
    assert largest_gap(exact.model.state_dict(), trial.train()) > 1e-4


@pytest.mark.parametrize("with_scheduler", [False, True])
def test_the_users_optimizer_is_used_and_left_as_it_was(with_scheduler):
    optimizer = torch.optim.RMSprop((model := Tagger()).parameters(), lr=0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3) if with_scheduler else None
    trainer = trainer_for(model, optimizers=(optimizer, scheduler), warmup_steps=2)
    before, held, drawn = (
        copy.deepcopy(optimizer.state_dict()),
        dict(vars(trainer)),
        torch.get_rng_state(),
    )
    Trial(Job.from_trainer(trainer))
    assert optimizer.state_dict() == before and torch.equal(drawn, torch.get_rng_state())
    assert all(value is held[name] for name, value in vars(trainer).items())
    assert_trains_alike(trainer)


def test_a_trainer_that_has_trained_goes_on_as_it_would():
    trainer = trainer_for(lr_scheduler_type="constant")
    trainer.train()
    assert_trains_alike(trainer)


def lora():
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
    still = {
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **still, initializer_range=0.3)).eval()
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))


def t5():
    torch.manual_seed(0)
    sizes = {
        "vocab_size": WORDS,
        "d_model": 8,
        "d_kv": 4,
        "d_ff": 8,
        "num_layers": 1,
        "num_heads": 2,
    }
    return hf.T5ForConditionalGeneration(
        hf.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    )


SEQ2SEQ = {"kind": hf.Seq2SeqTrainer, "args_kind": hf.Seq2SeqTrainingArguments}


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [{"model": lora}, pytest.param({"model": t5} | SEQ2SEQ, marks=pytest.mark.exhaustive)],
    ids=["lora", "t5"],
)
def test_real_architectures_accumulate_as_in_the_trainer(given):
    assert_trains_alike(trainer_for(**SUMMING | given))


def random_operators(trainer):
    nodes = Trial(Job.from_trainer(trainer)).spec.program.train.nodes
    return [n for n in nodes if "rand" in n.op or ("dropout" in n.op and n.args["train"])]


def test_layers_in_eval_mode_train_as_the_trainer_has_them():
    model = Tagger()
    model.drop = nn.Dropout(0.5).eval()
    assert random_operators(trainer_for(model)) and not model.drop.training


def test_neftune_adds_noise_within_its_bound():
    job = Job.from_trainer(trainer := trainer_for(neftune_noise_alpha=5))
    seen, batch = [], next(iter(job.train))
    with job.model.norm.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        job.loss(job.model, batch)
    noise = (seen[0] - job.model.embed(batch["input_ids"])).abs().max() * seen[0][0].numel() ** 0.5
    assert 4.5 < noise <= 5.001
    assert random_operators(trainer)


def hits(evaluated):
    guesses, labels = evaluated
    guesses = guesses[0] if isinstance(guesses, tuple) else guesses
    guesses = guesses.argmax(-1) if guesses.ndim == 3 else guesses
    return {"eval_hits": (guesses == labels)[labels != -100].mean(), "padding": (guesses < 0).sum()}


class TwoOutputs(Tagger):
    def forward(self, input_ids, labels=None):
        return super().forward(input_ids, labels) | {"states": self.embed(input_ids)}


@pytest.mark.parametrize(
    ("model", "preprocess"),
    [
        (Tagger, None),
        (TwoOutputs, None),
        (TwoOutputs, lambda outputs, _: outputs[0].argmax(-1)),
        (Tagger, lambda logits, labels: (logits.argmax(-1), labels)),
    ],
)
def test_metrics_are_the_trainers(model, preprocess):
    given = {"model": model, "compute_metrics": hits, "preprocess_logits_for_metrics": preprocess}
    job = Job.from_trainer(trainer := trainer_for(per_device_eval_batch_size=2, **given))
    trial, due = Trial(job), trainer.evaluate()
    found = Metrics(job.metrics).compute(trial.spec, trial.state_dict(), trial.blobs, "")
    assert found == {name: due[f"eval_{name}"] for name in ("hits", "padding")}


BEST = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
BY_HITS = BEST | {"compute_metrics": hits, "metric_for_best_model": "eval_hits"}


def stopping(*given):
    return {"callbacks": [hf.EarlyStoppingCallback(*given)]}


@pytest.mark.parametrize(
    ("given", "due"),
    [
        (BEST | stopping(2), {"keep": "best", "patience": 2, "steps_per_round": 5}),
        (BY_HITS, {"keep": "max:hits", "patience": None}),
        (BY_HITS | {"greater_is_better": False}, {"keep": "min:hits"}),
        ({"eval_strategy": "steps", "eval_steps": 0.2}, {"keep": "last", "steps_per_round": 2}),
        ({"processing_class": "a tokenizer", "seed": 3}, {"seed": 3, "clip_norm": 1.0}),
    ],
)
def test_evaluation_decides_the_rounds_and_the_result(given, due):
    job = Job.from_trainer(trainer := trainer_for(**given))
    assert {name: getattr(job, name) for name in due} == due
    assert job.model is trainer.model
    assert list(job.loss.saved_with) == ["a tokenizer"] * ("processing_class" in given)


def test_every_argument_of_the_installed_trainer_is_judged_once():
    groups = review.HONOURED_ARGUMENTS, review.HARMLESS_ARGUMENTS, review.JUDGED_ELSEWHERE
    judged = [n for g in (*groups, review.WARNED_ARGUMENTS, review.REFUSED_ARGUMENTS) for n in g]
    assert len(judged) == len(set(judged))
    assert {each.name for each in dataclasses.fields(hf.Seq2SeqTrainingArguments)} <= set(judged)


def overriding(name):
    method = getattr(hf.Trainer, name)
    return {"kind": type("Mine", (hf.Trainer,), {name: lambda *a, **k: method(*a, **k)})}


class Chatty(hf.TrainerCallback):
    pass


def with_extra(outputs, labels, num_items_in_batch):
    return by_items(outputs, labels, num_items_in_batch) + outputs["logits"].square().mean()


WARNED = {
    "alpha": {"args_kind": DistillingArguments, "alpha": 0.5},
    "Chatty": {"callbacks": [Chatty()]},
    "overrides evaluate": overriding("evaluate"),
    "report_to": {"report_to": "tensorboard"},
    "auto_find_batch_size": {"auto_find_batch_size": True},
    "resume_from_checkpoint": {"resume_from_checkpoint": "somewhere"},
    "watches 'hits'": BY_HITS | stopping(),
    "early_stopping_threshold": BEST | stopping(1, 0.1),
    "eval_delay": BEST | {"eval_delay": 1},
    "save_steps": BEST | {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2},
    "predict_with_generate": SEQ2SEQ | {"predict_with_generate": True, "compute_metrics": hits},
    "include_for_metrics": {"include_for_metrics": ["inputs"], "compute_metrics": hits},
    r"leaves out \['b'\]": {"eval_dataset": {"a": rows(4), "b": rows(4)}},
    "keeps the first": {"model": TwoOutputs, "compute_metrics": lambda e: {"n": e[0][1].sum()}},
    "auxiliary": SUMMING | {"compute_loss_func": with_extra},
}


@pytest.mark.parametrize("words", WARNED)
def test_what_is_not_honoured_is_named(words):
    trainer = trainer_for(**WARNED[words])
    with pytest.warns(JobWarning, match=words) as caught:
        Job.from_trainer(trainer)
    assert [each.filename for each in caught if each.category is JobWarning] == [__file__]


class Annealing(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs)["loss"] * min(1, self.state.global_step / self.state.max_steps)


REFUSED = {
    "overrides training_step": (overriding("training_step"), {}),
    "ReduceLROnPlateau": (BEST | {"lr_scheduler_type": "reduce_lr_on_plateau"}, {}),
    "Adafactor cannot travel": ({"optim": "adafactor"}, {}),
    "depends on global_step": ({"kind": Annealing}, {}),
    "best model by 'hits'": (BY_HITS | {"include_for_metrics": ["loss"]}, {}),
    "epochs comes from the Trainer": ({}, {"epochs": 5}),
    "no train_dataset": ({"train_dataset": None}, {}),
    "no step": ({"num_train_epochs": 0}, {}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_would_train_otherwise_is_refused(words):
    given, settings = REFUSED[words]
    with warnings.catch_warnings(action="ignore"), pytest.raises(JobError, match=words):
        Trial(Job.from_trainer(trainer_for(**given), **settings))
