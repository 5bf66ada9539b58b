"""Lightning's own `fit`, run up to its first epoch, so that it does its own setting up."""

import importlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader

from tdml.core import JobError, warn
from tdml_client.integrations.inspection import overridden
from tdml_client.integrations.lightning.review import precision_of

_COPIED = (
    *("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val"),
    *("limit_train_batches", "limit_val_batches", "check_val_every_n_epoch"),
)


def package_of(module: Any) -> Any:
    """`lightning.pytorch` or `pytorch_lightning`, whose classes are alike and do not mix."""
    for base in reversed(type(module).__mro__):
        if base.__name__ == "LightningModule":
            return importlib.import_module(base.__module__.removesuffix(".core.module"))
    raise JobError(f"module is a {type(module).__name__}. Give a LightningModule.")


class Fit:
    """Holds a `Trainer` of its own, on the CPU and with no callbacks. The user's is only read."""

    def __init__(
        self, module: Any, data: tuple[Any, Any, Any], like: Any, epochs: int | None
    ) -> None:
        self.module, self.package = module, package_of(module)
        train, validation, self.datamodule = data
        self.trainer = self._trainer_like(like, epochs)
        source = module if self.datamodule is None else self.datamodule
        with ExitStack() as stack:
            stack.enter_context(_quiet())
            stack.enter_context(self.attached("training"))
            stack.enter_context(patch.object(module, "configure_callbacks", list))
            stack.enter_context(torch.enable_grad())
            if train is None and "train_dataloader" in overridden(source, self._base_of(source)):
                make = source.train_dataloader
                stack.enter_context(patch.object(source, "train_dataloader", lambda: _Lazy(make())))
            self._start(None if train is None else _Lazy(train), validation)
        self.train: DataLoader[Any] = self.trainer.train_dataloader.loader
        self.validation = self._validation(validation)

    @contextmanager
    def attached(self, stage: str) -> Iterator[None]:
        """Inside, `self.trainer` in the user's code is ours, and is `training` or `validating`."""
        owners = [each for each in (self.module, self.datamodule) if each is not None]
        with ExitStack() as stack:
            for owner in owners:
                before = None
                with suppress(RuntimeError):  # a module's way to say that it has none
                    before = owner.trainer
                stack.callback(setattr, owner, "trainer", before)
                owner.trainer = self.trainer
            setattr(self.trainer, stage, True)
            yield

    def owner_of(self, hook: str) -> Any:
        """Of a batch-transfer hook. The DataModule's takes the place of the module's."""
        data = self.datamodule
        own = data is not None and hook in overridden(data, self._base_of(data))
        return data if own else self.module

    def _base_of(self, owner: Any) -> Any:
        package = self.package
        return package.LightningModule if owner is self.module else package.LightningDataModule

    def _trainer_like(self, like: Any, epochs: int | None) -> Any:
        package, settings = self.package, dict[str, Any](max_epochs=None, max_steps=-1)
        if like is not None:
            settings = {name: getattr(like, name) for name in _COPIED}
            settings["precision"] = precision_of(like)
            settings["val_check_interval"] = getattr(like, "val_check_interval", None)
            if settings["val_check_interval"] is None:
                warn("The job does not honour a val_check_interval in time. It goes by epochs.")
        if epochs is not None:
            settings["max_epochs"] = epochs
        if settings["max_epochs"] in (None, -1) and settings["max_steps"] == -1:
            raise JobError(
                "A job needs an end. Pass epochs=, or a trainer with max_epochs or max_steps."
            )

        def stop(*_: object) -> None:
            raise _ReadyError

        # As plain attributes, the counters can be set from outside.
        counters = {"current_epoch": 0, "global_step": 0, "is_last_batch": False}
        with _quiet():
            return type("Trainer", (package.Trainer,), counters)(
                accelerator="cpu",
                devices=1,
                logger=package.loggers.logger.DummyLogger(),
                callbacks=[package.callbacks.LambdaCallback(on_train_epoch_start=stop)],
                num_sanity_val_steps=0,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                enable_autolog_hparams=False,
                **settings,
            )

    def _start(self, train: Any, validation: Any) -> None:
        try:
            self.trainer.fit(self.module, train, validation, self.datamodule)
        except _ReadyError:
            return
        except JobError:
            raise
        except Exception as error:
            raise JobError(
                f"Lightning cannot set the fit up: {type(error).__name__}: {error}"
            ) from error
        raise JobError("The fit would take no step. Check the epochs, the limits and the loader.")

    def _validation(self, given: Any) -> DataLoader[Any] | None:
        trainer = self.trainer
        if trainer.enable_validation and trainer.val_dataloaders is None:
            with _quiet(), self.attached("validating"):  # it is not due in the first epoch
                trainer.fit_loop.epoch_loop.val_loop.setup_data()
        found = given if trainer.val_dataloaders is None else trainer.val_dataloaders
        if isinstance(found, list | tuple | dict):
            found, *others = (found.values() if isinstance(found, dict) else found) or [None]
            if others:
                warn(f"A job has one validation set. It takes the first of {len(others) + 1}.")
        if not isinstance(found, DataLoader | None):
            raise JobError(f"validation is a {type(found).__name__}. Give a DataLoader.")
        return found


class _ReadyError(Exception):
    """Ends `fit` without its closing hooks, which might remove the data."""


class _Lazy:
    """A loader that draws no random number when `fit` calls `iter` on it ahead of time."""

    def __init__(self, loader: Any) -> None:
        if not isinstance(loader, DataLoader):
            raise JobError(
                f"The training data is a {type(loader).__name__}, and a job reads one DataLoader. "
                "Give one, with a Dataset that joins the sources if there are several."
            )
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader


@contextmanager
def _quiet() -> Iterator[None]:
    """Lightning's remarks on devices and workers are about a fit that will not take place."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
        stack.callback(partial(logging.disable, logging.root.manager.disable))
        logging.disable(max(logging.INFO, logging.root.manager.disable))
        yield
