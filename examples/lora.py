"""Train a LoRA adapter for distilgpt2 on the answers to prompts, and not on the prompts.

    pip install transformers accelerate datasets peft
    python examples/docstrings.py docstrings.csv
    python examples/lora.py docstrings.csv [--local]

Any CSV with the columns `prompt` and `text` will do.
"""

import argparse

from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

from tdml_client import Job, LocalNetwork

parser = argparse.ArgumentParser()
parser.add_argument("csv")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--rows", type=int, default=600)
parser.add_argument("--out", default="out/adapter")
parser.add_argument("--local", action="store_true", help="train in this process")
options = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token


def encode(row):
    prompt = tokenizer(row["prompt"])["input_ids"][:20]
    answer = [*tokenizer(" " + row["text"])["input_ids"][:24], tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


data = Dataset.from_csv(options.csv).take(options.rows)
data = data.map(encode, remove_columns=data.column_names).train_test_split(test_size=0.2, seed=0)


def trainer_of(model):
    return Trainer(
        model,
        TrainingArguments(
            options.out,
            num_train_epochs=1,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            learning_rate=2e-3,
            lr_scheduler_type="cosine",
            warmup_steps=0.1,
            save_strategy="no",
        ),
        train_dataset=data["train"],
        eval_dataset=data["test"],
        data_collator=DataCollatorForSeq2Seq(tokenizer),  # it pads the labels too
        processing_class=tokenizer,
    )


adapter = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
trainer = trainer_of(get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), adapter))
if options.local:
    trainer.train()
    trainer.save_model(options.out)
else:
    with LocalNetwork(servers=1, trainers=1) as network:
        network.client().submit(Job.from_trainer(trainer)).wait().save_pretrained(options.out)

tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(options.model), options.out)
print(f"Validation loss: {trainer_of(tuned).evaluate()['eval_loss']:.4f}")
