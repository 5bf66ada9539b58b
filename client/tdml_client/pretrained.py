"""The files that `from_pretrained` needs, taken from a model at submission and written later.

transformers and peft are looked up, never imported: a model of theirs has loaded them already.

A fetched folder and an attached run keep the state dict's keys, where transformers would rename
some to an older checkpoint's. `from_pretrained` loads both. Execution version 1 stores no files.
"""

import copy
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save
from torch import Tensor

from tdml.core import encode, warn
from tdml.core.files import write_output
from tdml.core.temporary import TemporaryFolder
from tdml.core.units import format_bytes
from tdml.receipts.attachment import Attachment, is_plain_name
from tdml.receipts.layout import ADAPTER_FILE
from tdml_client.steps import TrainingStep

if TYPE_CHECKING:
    from tdml_client.job import Job

_MAX_FILE_BYTES = 45 * 2**20
"""For all files together. As base64 they then fit the limit on a downloaded record."""


def originals_of(job: "Job") -> tuple[Any, ...]:
    """The model, then whatever is saved with it."""
    return job.model, *(job.loss.saved_with if isinstance(job.loss, TrainingStep) else ())


def attachment_of(job: "Job") -> bytes | None:
    """It is stored with the job, so that any machine that fetches the model can write it."""
    try:
        attachment = _attachment(job.keep, *originals_of(job))
    except Exception as error:  # such as a config that JSON cannot hold; training needs none of it
        warn(
            "Cannot save the model's config or tokenizer with the job, so a fetched folder will "
            f"lack them. {type(error).__name__}: {error}"
        )
        attachment = Attachment(job.keep)
    return None if attachment == Attachment() else encode(attachment)


def _attachment(keep: str, model: Any, *companions: Any) -> Attachment:
    checkpoint, adapters = dict[str, str](), dict[str, dict[str, str]]()
    with TemporaryFolder("files") as folder:
        if _is_a(model, "peft", "PeftModel") or _has_added_adapter(model):
            adapters = _save_adapter_configs(model, folder)
        elif _is_a(model, "transformers.modeling_utils", "PreTrainedModel"):
            checkpoint = _save_configs(model, folder)
        for each in companions:
            each.save_pretrained(str(folder))
        return Attachment(keep, _files_in(folder), checkpoint, adapters)


def write_attached(folder: Path, attachment: Attachment, state_dict: Mapping[str, Tensor]) -> None:
    """All but the weights of a whole model."""
    for name, content in attachment.files.items():
        write_output(folder / name, content)
    for name, keys in attachment.adapters.items():
        # The file format refuses tensors that share memory, as tied ones do.
        tensors = {key: state_dict[source].clone() for key, source in keys.items()}
        write_output(folder / name, save(tensors, {"format": "pt"}))


def _has_added_adapter(model: Any) -> bool:
    """Whether it is a transformers model that got one by `add_adapter`."""
    try:
        return _is_a(model, "transformers.modeling_utils", "PreTrainedModel") and bool(
            model.active_adapters()
        )
    except ValueError:  # which says that it has none, or that peft is not installed
        return False


def _is_a(model: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def _save_configs(model: Any, folder: Path) -> dict[str, str]:
    """Returns the checkpoint's keys, which leave out the weights that loading ties again."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = str(model.dtype).removeprefix("torch.")
    # Their `save_pretrained` refuses settings that do not matter to training.
    config.to_json_file(folder / "config.json")
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    held = model.state_dict(keep_vars=True)
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    return {key: key for key, tensor in held.items() if held.get(tied.get(key)) is not tensor}


def _save_adapter_configs(model: Any, folder: Path) -> dict[str, dict[str, str]]:
    """Returns the keys of each adapter's file, laid out as the model's own method would."""
    wrapped, adapters = _is_a(model, "peft", "PeftModel"), {}
    base, held = model.get_base_model() if wrapped else model, model.state_dict()
    for name in model.peft_config if wrapped else model.active_adapters()[:1]:
        place = f"{name}/" if wrapped and name != "default" else ""
        keys = _adapter_keys(model, name, held)
        if keys is None or not is_plain_name(place + ADAPTER_FILE):
            warn(
                f"peft computes the weights of the adapter {name!r} when it saves them, which "
                "needs your model. Call save_pretrained on this run's result: a fetched folder or "
                "an attached run will have only the whole state dict."
            )
            continue
        prefix = "" if wrapped else "base_model.model."
        adapters[place + ADAPTER_FILE] = {prefix + key: source for key, source in keys.items()}
        config = copy.deepcopy(model.peft_config[name])
        config.inference_mode = True
        config.base_model_name_or_path = (
            config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
        )
        kind = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(folder / place, auto_mapping_dict=None if config.task_type else kind)
    return adapters


def _adapter_keys(model: Any, name: str, held: Mapping[str, Tensor]) -> dict[str, str] | None:
    """None unless each tensor that peft saves is one of the state dict's."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        saved = sys.modules["peft"].get_peft_model_state_dict(model, dict(held), name)
    sources = {id(tensor): key for key, tensor in held.items()}
    # A plain prompt is saved as a copy of its encoder's only weight.
    encoder = [key for key in held if key.startswith(f"prompt_encoder.{name}.")]
    prompt = saved.get("prompt_embeddings")
    if prompt is not None and len(encoder) == 1 and torch.equal(prompt, held[encoder[0]].cpu()):
        sources[id(prompt)] = encoder[0]
    if any(id(tensor) not in sources for tensor in saved.values()):
        return None
    return {key: sources[id(tensor)] for key, tensor in saved.items()}


def _files_in(folder: Path) -> dict[str, bytes]:
    files, left_out, room = {}, [], _MAX_FILE_BYTES
    paths = (path for path in folder.rglob("*") if path.is_file())
    for size, path in sorted((path.stat().st_size, path) for path in paths):
        if is_plain_name(name := path.relative_to(folder).as_posix()) and size <= room:
            files[name], room = path.read_bytes(), room - size
        else:
            left_out.append(name)
    if left_out:
        warn(
            f"A job carries up to {format_bytes(_MAX_FILE_BYTES)} of files with plain names, so "
            f"a fetched folder will lack {', '.join(left_out)}. Save those there yourself."
        )
    return files
