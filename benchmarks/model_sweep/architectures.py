"""Architectures of `transformers`, tiny and with random weights.

Each keeps its default config but for its sizes and its dropout. Text and audio come in batches of
several lengths, padded as a collator would.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.model_sweep.check import Workload

Batch = dict[str, Tensor]
VOCABULARY = 64
SHAPES = (3, 7), (3, 12), (2, 5)
_SIZES = {
    "hidden_size d_model n_embd dim embed_dim embedding_size pooler_hidden_size": 16,
    "word_embed_proj_dim true_hidden_size intra_bottleneck_size hidden_dim": 16,
    "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
    "num_hidden_layers num_layers n_layer n_layers num_decoder_layers": 2,
    "encoder_layers decoder_layers num_experts_per_tok": 2,
    "num_attention_heads num_heads n_head n_heads num_key_value_heads": 2,
    "encoder_attention_heads decoder_attention_heads": 2,
    "head_dim d_kv": 8,
    "num_experts num_local_experts n_routed_experts rotary_dim": 4,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 2,
}
SIZES = {name: size for names, size in _SIZES.items() for name in names.split()}


def tokens(rows: int, length: int) -> Batch:
    mask = (torch.arange(length) < length - torch.arange(rows)[:, None]).long()
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def transcript(rows: int, length: int) -> Tensor:
    ids = tokens(rows, length)["input_ids"]
    return ids.masked_fill(ids == 0, -100)


def language(rows: int, length: int) -> Batch:
    batch = tokens(rows, length)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def sentences(rows: int, length: int) -> Batch:
    return tokens(rows, length) | {"labels": torch.randint(2, (rows,))}


def tags(rows: int, length: int) -> Batch:
    return tokens(rows, length) | {"labels": transcript(rows, length).fmod(2)}


def answers(rows: int, length: int) -> Batch:
    ends = {name: torch.randint(3, (rows,)) for name in ("start_positions", "end_positions")}
    return tokens(rows, length) | ends


def pairs(rows: int, length: int) -> Batch:
    return tokens(rows, length) | {"labels": transcript(rows, length // 2 + 2)}


def images(rows: int, _: int) -> Batch:
    return {"pixel_values": torch.randn(rows, 3, 32, 32), "labels": torch.randint(2, (rows,))}


def speech(rows: int, length: int) -> Batch:
    mask = tokens(rows, 30 * length)["attention_mask"]
    sound = {"input_values": torch.randn(mask.shape) * mask, "attention_mask": mask}
    return sound | {"labels": transcript(rows, length // 2 + 1)}


def spectrograms(rows: int, length: int) -> Batch:
    return {"input_features": torch.randn(rows, 8, 20), "labels": transcript(rows, length)}


def sounds(rows: int, _: int) -> Batch:
    return {"input_values": torch.randn(rows, 32, 32), "labels": torch.randint(2, (rows,))}


def build(kind: str, head: str, batch: Callable[[int, int], Batch], **settings: Any) -> Workload:
    import transformers

    transformers.logging.set_verbosity_error()
    default = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {k: v for k, v in SIZES.items() if k in default and not isinstance(default[k], list)}
    rates = [k for k, v in default.items() if "drop" in k and isinstance(v, float)]
    calm = {name: 0.0 for name in rates if "layerdrop" not in name}
    config = transformers.AutoConfig.for_model(kind, **sizes | calm | settings)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    return Workload(model, [batch(*shape) for shape in SHAPES])


def family(kinds: str, head: str, batch: Any, **settings: Any) -> dict[str, Any]:
    return {kind: partial(build, kind, head, batch, **settings) for kind in kinds.split()}


def variant(label: str, made: dict[str, Any]) -> dict[str, Any]:
    return {f"{kind}+{label}": make for kind, make in made.items()}


CAUSAL, CLASSIFIER = ("CausalLM", language), ("SequenceClassification", sentences)
SEQ2SEQ, VISION = ("Seq2SeqLM", pairs), ("ImageClassification", images)
WAVES = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WHISPER = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}
RELATIVE = {"relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]}
DROPPING = {"encoder_layerdrop": 0.4, "decoder_layerdrop": 0.4}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}

ARCHITECTURES: dict[str, Callable[[], Workload]] = {
    **family("bert distilbert roberta albert electra deberta deberta-v2 mpnet", *CLASSIFIER),
    **variant("relative", family("deberta-v2", *CLASSIFIER, **RELATIVE)),
    **family("modernbert", "MaskedLM", language),
    **family("xlm-roberta", "TokenClassification", tags),
    **variant("answers", family("bert", "QuestionAnswering", answers)),
    **variant("classifier", family("llama", *CLASSIFIER)),
    **family("gpt2 gpt_neox gptj opt bloom falcon llama mistral qwen2 qwen3", *CAUSAL),
    **family("gemma2 gemma3_text phi phi3 olmo2", *CAUSAL),
    **family("mixtral qwen2_moe qwen3_moe olmoe granitemoe gpt_oss", *CAUSAL),
    **variant("router_loss", family("mixtral qwen3_moe", *CAUSAL, output_router_logits=True)),
    **family("mamba", *CAUSAL),
    **variant("padded", family("mamba", "CausalLM", lambda rows, _: language(rows, 5))),
    **variant("layerdrop", family("opt", *CAUSAL, layerdrop=0.4)),
    **family("t5 mt5 bart mbart marian pegasus m2m_100", *SEQ2SEQ, decoder_start_token_id=1),
    **variant("layerdrop", family("bart", *SEQ2SEQ, **DROPPING)),
    **family("vit beit dinov2", *VISION, image_size=32, patch_size=16),
    **family("resnet", *VISION, **STAGES),
    **family("convnext convnextv2", *VISION, **STAGES, num_stages=2),
    **family("swin", *VISION, image_size=32, depths=[2, 1], num_heads=[2, 2], window_size=4),
    **family("whisper", "SpeechSeq2Seq", spectrograms, **WHISPER),
    **variant("layerdrop", family("whisper", "SpeechSeq2Seq", spectrograms, **WHISPER, **DROPPING)),
    **family("wav2vec2", "CTC", speech, **WAVES),
    **variant(
        "unmasked",
        family("wav2vec2 hubert wavlm", "CTC", speech, **WAVES, apply_spec_augment=False),
    ),
    **family(
        "audio-spectrogram-transformer",
        "AudioClassification",
        sounds,
        max_length=32,
        num_mel_bins=32,
    ),
}
