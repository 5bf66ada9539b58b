"""The models of the serving benchmark, untrained, and made-up rows for them."""

import torch
from torch import Tensor, nn

from benchmarks.speed.models import reference_cnn

NAME = "benchmark"
BATCH_ROWS = 32
REPLICAS = 2

_BERT_TOKENS, _BERT_VOCABULARY = 64, 30522


def build(kind: str) -> nn.Module:
    torch.manual_seed(0)
    if kind == "cnn":
        return reference_cnn().eval()
    from transformers import BertConfig, BertForSequenceClassification

    bert_mini = BertConfig(
        hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024
    )
    return BertForSequenceClassification(bert_mini).eval()


def rows(kind: str, count: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    if kind == "cnn":
        return {"input": torch.rand(count, 1, 28, 28, generator=generator)}
    ids = torch.randint(1, _BERT_VOCABULARY, (count, _BERT_TOKENS), generator=generator)
    lengths = torch.randint(8, _BERT_TOKENS + 1, (count, 1), generator=generator)
    mask = (torch.arange(_BERT_TOKENS) < lengths).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


@torch.inference_mode()
def forward(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(batch["input"]) if "input" in batch else model(**batch).logits
