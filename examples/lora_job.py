"""LoRA on a Hugging Face model as it comes. After the first round, only the adapters travel.

    pip install transformers peft
    tdml run examples/lora_job.py

The model is a small GPT-2 with random weights; `from_pretrained` works the same way.
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

from tdml_client import Job

torch.manual_seed(0)
config = GPT2Config(
    vocab_size=128, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
)
adapters = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(GPT2LMHeadModel(config), adapters)
tokens = torch.tensor(list(b"all work and no play " * 256)).view(-1, 16)

job = Job(
    model,
    train={"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens},
    loss=None,  # the model's output carries its own
    optimizer=torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02),
    batch_size=16,
    pipelines=2,
    rounds=3,
)
