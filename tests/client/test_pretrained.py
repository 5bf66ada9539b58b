"""Saving a trained model, with the user's own at hand and from the job's attachment alone."""

import copy
import pickle
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import nn

from tdml.core import FormatError, encode
from tdml.core.tensors import pack
from tdml.receipts.attachment import Attachment, is_plain_name
from tdml_client import JobWarning, Result
from tdml_client.following.trained_model import TrainedModel
from tdml_client.pretrained import attachment_of, originals_of, write_attached
from tdml_client.steps import TrainingStep

IDS = torch.arange(12).view(2, 6)
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 16, "num_key_value_heads": 2}


def llama(kind=hf.LlamaForCausalLM, **settings):
    torch.manual_seed(0)
    return kind(hf.LlamaConfig(**TEXT, pad_token_id=0, tie_word_embeddings=True, **settings))


class WithTokenizer(TrainingStep):
    def __init__(self):
        words = Tokenizer(WordLevel({"?": 0, "cat": 1}, unk_token="?"))
        self.saved_with = (hf.PreTrainedTokenizerFast(tokenizer_object=words),)

    def __call__(self, model, batch):
        return model(**batch)


def trained(model, *, attached, loss=None):
    """A copy of the model with other trainable weights, and the result that holds those."""
    job, after = SimpleNamespace(model=model, loss=loss, keep="last"), copy.deepcopy(model).eval()
    with torch.no_grad():
        for each in after.parameters():
            each += torch.randn_like(each) * 0.3 * each.requires_grad
    tensors = [
        SimpleNamespace(name=key, keys=(key,), role="trainable" if v.requires_grad else "frozen")
        for key, v in model.state_dict(keep_vars=True).items()
    ]
    spec, data = SimpleNamespace(program=SimpleNamespace(tensors=tensors)), attachment_of(job)
    downloads = SimpleNamespace(
        job_id=1,
        spec=spec,
        attachment=Attachment.read(data, spec) if data else Attachment(),
        tensors=lambda *_: after.state_dict(),
    )
    source = TrainedModel(downloads, "", () if attached else originals_of(job))
    return after, Result(source.state_dict(), "", "completed", (), 0, {}, {}, 0, _model=source)


def assert_same_logits(loaded, expected, inputs=IDS):
    torch.testing.assert_close(loaded.eval()(inputs).logits, expected(inputs).logits)


either_way = pytest.mark.parametrize("attached", [False, True], ids=["submitted", "attached"])


@either_way
def test_a_language_model_keeps_its_ties_its_generation_config_and_its_tokenizer(
    attached, tmp_path
):
    model = llama()
    model.generation_config.max_new_tokens = 17
    before, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    after, result = trained(model, attached=attached, loss=WithTokenizer())
    loaded = hf.AutoModelForCausalLM.from_pretrained(result.save_pretrained(tmp_path / "new"))
    assert_same_logits(loaded, after)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert "lm_head.weight" not in load_file(tmp_path / "new/model.safetensors")
    assert loaded.generation_config.max_new_tokens == 17
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "new")("cat").input_ids == [1]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.config.to_dict() == config


@pytest.mark.parametrize("name", ["mixtral", "vit", "llama"])
def test_a_model_whose_checkpoint_has_other_keys_loads_however_it_was_written(name, tmp_path):
    inputs = torch.randn(2, 3, 4, 4) if name == "vit" else IDS
    model = {
        "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_local_experts=2)),
        "vit": lambda: hf.ViTForImageClassification(
            hf.ViTConfig(**SIZES, image_size=4, patch_size=2)
        ),
        "llama": llama,
    }[name]()
    for attached in (False, True):
        after, result = trained(model, attached=attached)
        folder = result.save_pretrained(tmp_path / str(attached))
        assert_same_logits(type(model).from_pretrained(folder), after, inputs)
    after.save_pretrained(tmp_path / "own")
    own, ours = (load_file(tmp_path / each / "model.safetensors") for each in ("own", "False"))
    assert ours.keys() == own.keys()
    (folder / "model.safetensors").write_bytes(b"".join(pack(result.state_dict)))  # as fetched
    assert_same_logits(type(model).from_pretrained(folder), after, inputs)


ADAPTERS = {
    "lora with a head": lambda: peft.LoraConfig(task_type="SEQ_CLS", r=2),
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True, modules_to_save=["norm"]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@either_way
@pytest.mark.parametrize("name", ADAPTERS)
def test_peft_gets_the_adapter_alone(name, attached, tmp_path, caplog):
    kind = hf.LlamaForSequenceClassification if "head" in name else hf.LlamaForCausalLM
    after, result = trained(peft.get_peft_model(llama(kind), ADAPTERS[name]()), attached=attached)
    result.save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    assert not any("base_layer" in k for k in load_file(tmp_path / "adapter_model.safetensors"))
    assert_same_logits(peft.PeftModel.from_pretrained(llama(kind), tmp_path), after)
    assert "also trained" not in caplog.text


@either_way
def test_an_adapter_that_transformers_added_is_saved_alone_too(attached, tmp_path):
    model = llama()
    model.add_adapter(peft.LoraConfig(r=2))
    after, result = trained(model, attached=attached)
    loaded = peft.PeftModel.from_pretrained(llama(), result.save_pretrained(tmp_path))
    assert_same_logits(loaded, after)


def test_an_adapter_that_peft_computes_needs_the_users_model_and_says_so(tmp_path):
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    )
    with pytest.warns(JobWarning, match="needs your model"):
        after, result = trained(peft.get_peft_model(llama(), config), attached=False)
    loaded = peft.PeftModel.from_pretrained(llama(), result.save_pretrained(tmp_path))
    assert_same_logits(loaded, after)


def test_the_adapter_is_saved_even_after_the_users_model_has_lost_its_own(tmp_path):
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2))
    after, result = trained(model, attached=False)
    model.merge_and_unload()
    loaded = peft.PeftModel.from_pretrained(llama(), result.save_pretrained(tmp_path))
    assert_same_logits(loaded, after)


def test_trained_weights_that_the_adapter_leaves_out_are_named(tmp_path, caplog):
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2))
    model.get_base_model().model.norm.requires_grad_(True)
    trained(model, attached=False)[1].save_pretrained(tmp_path)
    assert "also trained 1 tensor(s)" in caplog.text and "norm.weight" in caplog.text


def test_a_config_that_cannot_be_saved_does_not_stop_the_job():
    model = llama()
    model.config.callback = object()
    with pytest.warns(JobWarning, match="Cannot save the model's config"):
        data = attachment_of(SimpleNamespace(model=model, loss=None, keep="best"))
    assert data == encode(Attachment("best"))


def test_any_other_model_gets_its_state_dict_and_a_result_can_be_pickled(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    after, result = trained(model, attached=False)
    pickle.loads(pickle.dumps(result)).save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), after.state_dict())


@pytest.mark.parametrize(
    "name",
    ["../up", "/root", "a/../../up", "a\\..\\up", "C:up", ".env", "", "a\n", "Receipt.json",
     "model.safetensors", "model.safetensors.", "evidence/0"],
)  # fmt: skip
def test_an_attachment_cannot_name_a_file_outside_its_place(name):
    spec = SimpleNamespace(program=SimpleNamespace(tensors=()))
    for attachment in (Attachment(files={name: b""}), Attachment(adapters={name: {}})):
        with pytest.raises(FormatError, match="unsafe file name"):
            Attachment.read(encode(attachment), spec)


def test_a_tokenizers_subfolder_is_kept(tmp_path):
    name = "additional_chat_templates/tool_use.jinja"
    assert is_plain_name(name)
    write_attached(tmp_path, Attachment(files={name: b"text"}), {})
    assert (tmp_path / name).read_bytes() == b"text"
