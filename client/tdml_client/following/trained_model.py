"""The model behind a `Result`: reading its weights, and saving it for `from_pretrained`.

The run that `submit` returned keeps the frozen weights, encrypted, in the temporary folder. An
attached run downloads a peft model's base only for metrics, a whole fetch or `Result.state_dict`.
"""

import copy
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tdml.core import Digest, StorageError, TdmlError
from tdml.core.files import write_output
from tdml.core.tensors import pack
from tdml.receipts.layout import MODEL_FILE
from tdml_client.following.downloads import Downloads, state_dict_of
from tdml_client.pretrained import write_attached
from tdml_client.torch_lock import TORCH_LOCK

_log = logging.getLogger("tdml")


class TrainedModel:
    """`originals` are the user's model and what is saved with it. An attached run has none."""

    def __init__(self, downloads: Downloads, digest: Digest, originals: Sequence[Any]) -> None:
        self.digest, self._originals = digest, originals
        self._downloads: Downloads | None = downloads
        self._attachment, self._job_id = downloads.attachment, downloads.job_id
        self._adapter_keys = self._attachment.adapter_keys
        trained = (each for each in downloads.spec.program.tensors if each.role != "frozen")
        self._outside_adapter = [
            each.name for each in trained if each.keys and self._adapter_keys.isdisjoint(each.keys)
        ]
        self._state_dict: dict[str, Tensor] = {}
        self._whole = self._saved = False

    def __getstate__(self) -> dict[str, Any]:
        """A pickled result holds neither connections nor the user's model."""
        whole = {"_state_dict": self.state_dict(), "_downloads": None, "_originals": ()}
        return vars(self) | whole

    @property
    def defers_frozen_weights(self) -> bool:
        """Whether the user may want only an adapter, and the rest is not on this machine."""
        return bool(self._adapter_keys) and not self._originals

    def read_adapter(self) -> None:
        if downloads := self._downloads:
            tensors = downloads.tensors(self.digest, self._adapter_keys)
            self._state_dict = state_dict_of(downloads.spec, tensors)

    def state_dict(self) -> dict[str, Tensor]:
        if downloads := self._downloads:
            self._state_dict = state_dict_of(downloads.spec, downloads.tensors(self.digest))
            self._downloads, self._whole = None, True
        elif not self._whole:
            raise TdmlError(
                "The result holds only the adapter, and its client is closed. Read state_dict "
                f"before closing the client, or attach to job {self._job_id} again."
            )
        return self._state_dict

    def complete_unless_saved(self) -> None:
        """The client is closing, and a program may still read `state_dict` afterwards."""
        try:
            if not self._saved:
                self.state_dict()
        except TdmlError as error:
            _log.warning("Job %d: the result holds only the adapter. %s", self._job_id, error)
        self._downloads = None

    def save(self, folder: Path, state_dict: Mapping[str, Tensor] | None) -> None:
        """`state_dict` is None if the result has not read it."""
        if state_dict is None:
            state_dict = self._state_dict or self.state_dict()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"Cannot make the folder {folder}: {error.strerror}.") from None
        attachment, (model, *companions) = self._attachment, self._originals or [None]
        with TORCH_LOCK:
            twin = _with_weights(model, state_dict) if hasattr(model, "save_pretrained") else None
            if twin is None:
                write_attached(folder, attachment, state_dict)
            else:
                twin.save_pretrained(str(folder))
            for each in companions:
                each.save_pretrained(str(folder))
        if twin is None and not attachment.adapters:
            keys = attachment.checkpoint or {key: key for key in state_dict}
            weights = pack({key: state_dict[source] for key, source in keys.items()})
            write_output(folder / MODEL_FILE, weights)
        if attachment.adapters and (lost := self._outside_adapter):
            _log.warning(
                "Job %d also trained %d tensor(s) that its adapter does not hold, such as %s. "
                "They are in result.state_dict; peft's modules_to_save would include them.",
                *(self._job_id, len(lost), lost[0]),
            )
        self._saved = True


def _with_weights(model: nn.Module, state_dict: Mapping[str, Tensor]) -> Any:
    """A copy that shares the trained tensors, so that the library can save it in its own format.

    None if the model has other tensors by now, as after `merge_and_unload`, or cannot be copied.
    """
    held = model.state_dict(keep_vars=True)
    if {k: v.shape for k, v in held.items()} != {k: v.shape for k, v in state_dict.items()}:
        return None
    replacements: dict[int, Any] = {
        id(old): nn.Parameter(state_dict[key], old.requires_grad)
        if isinstance(old, nn.Parameter)
        else state_dict[key]
        for key, old in held.items()
    }
    try:
        return copy.deepcopy(model, replacements)
    except Exception:  # it holds something that refuses, such as a lock or an open file
        return None
