"""Fine-tune DistilBERT on a CSV with the Hugging Face Trainer.

    pip install transformers accelerate datasets torchmetrics
    python examples/docstrings.py docstrings.csv
    python examples/text_classification.py docstrings.csv [--local]

Any CSV with the columns `text` and `label` will do.
"""

import argparse

import torch
from datasets import Dataset
from torchmetrics.functional.classification import multiclass_f1_score
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from tdml_client import Job, LocalNetwork

parser = argparse.ArgumentParser()
parser.add_argument("csv")
parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--out", default="out/classifier")
parser.add_argument("--local", action="store_true", help="train in this process")
options = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
data = Dataset.from_csv(options.csv).class_encode_column("label")
names = data.features["label"].names
data = data.map(lambda rows: tokenizer(rows["text"], truncation=True, max_length=32), batched=True)
data = data.train_test_split(test_size=0.3, seed=0)


def compute_metrics(evaluated):
    logits, labels = map(torch.tensor, evaluated)
    return {"f1": multiclass_f1_score(logits, labels, len(names), average="macro").item()}


def trainer_of(model):
    return Trainer(
        model,
        TrainingArguments(
            options.out,
            num_train_epochs=1,
            per_device_train_batch_size=16,
            per_device_eval_batch_size=32,
            learning_rate=3e-5,
            warmup_steps=0.1,
            weight_decay=0.01,
            eval_strategy="epoch",
            save_strategy="no",
        ),
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,  # so each batch is padded to its own longest text
        compute_metrics=compute_metrics,
    )


load = AutoModelForSequenceClassification.from_pretrained
trainer = trainer_of(load(options.model, id2label=dict(enumerate(names))))
if options.local:
    trainer.train()
    trainer.save_model(options.out)
else:
    with LocalNetwork(servers=1, trainers=1) as network:
        network.client().submit(Job.from_trainer(trainer)).wait().save_pretrained(options.out)

scores = trainer_of(load(options.out)).evaluate()
print(f"Validation loss: {scores['eval_loss']:.4f}, F1: {scores['eval_f1']:.3f}")
