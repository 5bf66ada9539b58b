"""Fine-tune distilgpt2 over four trainers, none of which could train it alone.

    pip install transformers
    python examples/finetune_gpt2.py
    tdml plan examples/finetune_gpt2.py --trainer-memory 1.6GiB

The model comes from the Hugging Face hub (Apache 2.0), and the text is the language reference
that Python ships for `help()`. It takes a few short steps: raise `rounds` for a real run.
"""

import dataclasses
import re
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tdml_client import Job, JobError, LocalNetwork

NAME = "distilbert/distilgpt2"
TRAINER_MEMORY = "1.6 GiB"
ROW_TOKENS = 32


def as_batch(rows: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"input_ids": rows, "labels": rows}


tokenizer = AutoTokenizer.from_pretrained(NAME)
paragraphs = {re.sub(r"\s+", " ", each) for text in topics.values() for each in text.split("\n\n")}
encoded = tokenizer(sorted(paragraphs), truncation=True, max_length=ROW_TOKENS)["input_ids"]
rows = torch.tensor([each for each in encoded if len(each) == ROW_TOKENS]).unique(dim=0)
rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
test, validation, train = rows[:32], rows[32:48], rows[48:]

model = AutoModelForCausalLM.from_pretrained(NAME)
job = Job(
    model,
    name="distilgpt2 on the Python reference",
    train=as_batch(train),
    validation=as_batch(validation),
    loss=None,  # the model's output carries its own
    optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
    clip_norm=1.0,
    batch_size=8,
    micro_batches=2,
    rounds=2,
    steps_per_round=3,
    pipelines=1,
    stages=4,
    round_timeout=1800,  # four trainers share this one machine
)


@torch.no_grad()
def test_loss() -> float:
    return float(model.eval()(**as_batch(test)).loss)


def main() -> None:
    before, started = test_loss(), time.monotonic()
    with LocalNetwork(servers=1, trainers=4, trainer_memory=TRAINER_MEMORY) as network:
        client = network.client()
        try:
            client.submit(dataclasses.replace(job, stages=1))
        except JobError as refusal:
            print(f"One stage is refused. {refusal}")
        else:
            raise SystemExit(f"One stage fits in {TRAINER_MEMORY}. Lower TRAINER_MEMORY.")
        run = client.submit(job)
        for each in run.follow():
            verdicts = [seat.verdict for seat in each.seats if seat.role == "trainer"]
            print(f"round {each.number}  validation loss {each.loss:.3f}  {' '.join(verdicts)}")
        result = run.wait()
    model.load_state_dict(result.state_dict)
    print(f"Test loss: {before:.3f} before, {test_loss():.3f} after.")
    prompt = tokenizer("When an exception is raised,", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=24, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0]))
    print(f"Took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
