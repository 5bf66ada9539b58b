"""A LightningModule's way from a batch to its loss."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tdml.core import JobError
from tdml.graph.export.objective import prediction_in
from tdml_client.integrations.inspection import trying
from tdml_client.integrations.lightning.fit import Fit
from tdml_client.integrations.lightning.metric_calls import Call, MetricCalls, unwrapped
from tdml_client.steps import TrainingStep


@dataclass
class Outcome:
    """What one call of `training_step` or `validation_step` did."""

    batch: Any
    returned: Any = None
    logged: dict[str, Any] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    outputs: dict[nn.Module, Any] = field(default_factory=dict)
    """Of the module and of its children."""

    def loss(self, name: str | None = None) -> Any:
        """The one logged under `name`, or else the one returned."""
        if name is not None:
            return self.logged[name]
        returned = self.returned
        return (
            returned.get("loss", returned.get("val_loss"))
            if isinstance(returned, Mapping)
            else returned
        )

    def prediction(self, module: nn.Module) -> Tensor | None:
        """What `forward` gave, or else the only child that gave a prediction."""
        if module in self.outputs:
            return prediction_in(self.outputs[module])
        found = [p for each in self.outputs.values() if (p := prediction_in(each)) is not None]
        return found[0] if len(found) == 1 else None


class LightningStep(TrainingStep):
    micro_weights = "fixed"

    def __init__(self, fit: Fit) -> None:
        module, trainer = fit.module, fit.trainer
        self._fit = fit
        # Nothing but logs may depend on the counters. At 1, few of those are written.
        self.batch_idx = trainer.current_epoch = trainer.global_step = 1
        self.accumulation = trainer.accumulate_grad_batches
        self.max_steps = trainer.max_steps if trainer.max_steps > 0 else None
        names = "current_epoch", "global_step", "is_last_batch"
        self.counters = [(self, "batch_idx"), *((trainer, name) for name in names)]
        for config in trainer.lr_scheduler_configs:
            groups = trainer.optimizers[0].param_groups
            self.counters += [(config, "scheduler"), *((group, "lr") for group in groups)]
        own = [c for c in type(module).__mro__ if c not in fit.package.LightningModule.__mro__]
        methods = [v for each in own for v in vars(each).values() if inspect.isfunction(v)]
        self.code = [module.training_step, *methods]
        self._metrics, self._needed = MetricCalls(module, methods), set[tuple[int, str]]()
        self.validates_with = "training_step"
        self.loss_name: str | None = None
        """The name that the validation loss is logged under, unless it is returned."""
        self.select: Callable[[Outcome], Tensor | None] = lambda done: done.prediction(module)
        """From a validation step to the one tensor that metrics are given."""

    def __call__(self, model: Any, batch: Any) -> Any:
        if model.training:
            return self.run("training_step", batch).loss()
        done = self.run(self.validates_with, batch)
        return {"loss": done.loss(self.loss_name), "logits": self.select(done)}

    def tried(self, method: str, batch: Any, learn: bool = True) -> Outcome:
        with trying(self._fit.module, self, method == "training_step", method):
            done = self.run(method, batch, learn)
        self._metrics.learn(done.calls)
        return done

    def skip_metrics(self, method: str, batch: Any, loss_name: str | None) -> None:
        """From now on, of those that have been tried, all that this loss does not depend on."""
        metrics = self._metrics
        candidates = metrics.seen - self._needed

        def unaffected(skipped: set[tuple[int, str]]) -> bool:
            metrics.skipped = skipped
            return not self.tried(method, batch, learn=False).loss(loss_name).isnan().any()

        if candidates and not unaffected(candidates):
            self._needed |= {each for each in candidates if not unaffected({each})}
        metrics.skipped = metrics.seen - self._needed

    def leaves_torch(self, method: str, batch: Any) -> bool:
        """Whether it hands a tensor to NumPy or Python, as a metric of scikit-learn has it do."""
        with trying(self._fit.module, self, False, method), _Conversions() as conversions:
            self.run(method, batch)
        return bool(conversions.found)

    def run(self, method: str, batch: Any, learn: bool = False) -> Outcome:
        fit, module, done = self._fit, self._fit.module, Outcome(batch)

        def log(name: str, value: Any, *_: Any, **__: Any) -> None:
            done.logged[name] = unwrapped(value, done.calls)

        def note(child: nn.Module, _: Any, output: Any) -> None:
            done.outputs[child] = output

        with ExitStack() as stack:
            stack.enter_context(fit.attached("training" if module.training else "validating"))
            done.calls = stack.enter_context(self._metrics.watching(learn))
            for each in module.modules():
                if isinstance(each, fit.package.LightningModule):
                    stack.enter_context(patch.object(each, "log", log))
            for each in () if module.training else (module, *module.children()):
                if not type(each).__module__.startswith("torchmetrics"):
                    stack.enter_context(each.register_forward_hook(note))
            # The module's own hook may read its weights, so it belongs in the graph.
            if fit.owner_of("on_after_batch_transfer") is module:
                batch = module.on_after_batch_transfer(batch, 0)
            stack.enter_context(fit.trainer.precision_plugin.forward_context())
            function = getattr(module, method)
            done.returned = function(*(batch, self.batch_idx, 0)[: _arguments_of(function)])
        if method == "training_step" and done.loss() is None:
            raise JobError(
                "training_step returns no loss, and a job cannot skip a batch. Return one."
            )
        return done


class _Conversions(TorchFunctionMode):
    found = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.found |= func in (Tensor.numpy, Tensor.__array__, Tensor.tolist)
        return func(*args, **kwargs or {})


def _arguments_of(function: Callable[..., Any]) -> int:
    """How many it takes of the batch, its index and the loader's index."""
    parameters = list(inspect.signature(function).parameters.values())
    if any(each.kind == each.VAR_POSITIONAL for each in parameters):
        return 2
    named = [each for each in parameters if each.kind != each.VAR_KEYWORD]
    return min(len(named), 2) + any(each.default is each.empty for each in named[2:3])
