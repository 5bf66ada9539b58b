"""Naming whatever a `Trainer` is set to do that its job will not.

Only what is listed here as honoured or harmless passes in silence, so that a new release of
transformers cannot add something unnoticed.
"""

import dataclasses
import inspect
from typing import Any

from transformers import Seq2SeqTrainer, Trainer

from tdml.core import JobError, warn
from tdml_client.integrations.inspection import overridden


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


HONOURED_ARGUMENTS = _words("""
    per_device_train_batch_size per_device_eval_batch_size num_train_epochs max_steps seed data_seed
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio optim optim_args
    weight_decay adam_beta1 adam_beta2 adam_epsilon optim_target_modules max_grad_norm bf16
    gradient_accumulation_steps label_smoothing_factor neftune_noise_alpha accelerator_config
    eval_strategy eval_steps eval_on_start prediction_loss_only batch_eval_metrics label_names
    load_best_model_at_end metric_for_best_model greater_is_better remove_unused_columns
    train_sampling_strategy length_column_name dataloader_drop_last dataloader_num_workers
    dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context
    dataloader_in_order
""")
HARMLESS_ARGUMENTS = _words("""
    output_dir run_name project do_train do_eval do_predict use_cpu tf32 full_determinism use_cache
    activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
    gradient_checkpointing_kwargs torch_compile torch_compile_backend torch_compile_mode
    use_liger_kernel liger_kernel_config torch_empty_cache_steps dataloader_pin_memory
    bf16_full_eval fp16_full_eval eval_use_gather_object eval_accumulation_steps
    logging_strategy logging_steps logging_first_step logging_nan_inf_filter log_on_each_node
    log_level log_level_replica disable_tqdm include_num_input_tokens_seen skip_memory_metrics
    trackio_space_id trackio_bucket_id trackio_static_space_id
    save_strategy save_only_model save_on_each_node save_total_limit ignore_data_skip
    restore_callback_states_from_checkpoint hub_token hub_private_repo hub_model_id hub_strategy
    hub_always_push hub_revision average_tokens_across_devices local_rank fsdp_config
    ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend
    ddp_timeout sortish_sampler generation_max_length generation_num_beams generation_config
""")
"""They decide speed, logs or files, or matter only beside one of the others."""
JUDGED_ELSEWHERE = _words("""
    report_to enable_jit_checkpoint save_steps eval_delay include_for_metrics eval_do_concat_batches
    predict_with_generate
""")
"""With the callbacks, the metrics or the choice of the best model."""
WARNED_ARGUMENTS = {
    "fp16": "The job trains in the model's own precision. A native job honours bf16=True.",
    "auto_find_batch_size": "The job keeps the batch size. Pass micro_batches= to save memory.",
    "push_to_hub": "Upload what result.save_pretrained(folder) writes.",
    "resume_from_checkpoint": "The job starts at step 0, from the model as it is now.",
    "debug": "Debug with trainer.train().",
}
REFUSED_ARGUMENTS = _words("deepspeed fsdp parallelism_config")

_KNOWN_PARAMETERS = _words("""
    self model args data_collator train_dataset eval_dataset processing_class model_init callbacks
    compute_loss_func compute_metrics optimizers optimizer_cls_and_kwargs
    preprocess_logits_for_metrics
""")
_HONOURED_METHODS = _words("""
    compute_loss compute_loss_context_manager autocast_smart_context_manager _prepare_inputs
    _prepare_input _get_num_items_in_batch get_train_dataloader get_eval_dataloader _get_dataloader
    _get_train_sampler _get_eval_sampler _set_signature_columns_if_needed _remove_unused_columns
    _get_collator_with_removed_columns create_optimizer create_scheduler get_decay_parameter_names
    get_optimizer_cls_and_kwargs set_initial_training_values call_model_init
""")
_HARMLESS_METHODS = _words("""
    predict get_test_dataloader save_model _save create_model_card push_to_hub floating_point_ops
    num_examples hyperparameter_search
""")
_REFUSED_METHODS = _words("training_step _inner_training_loop _run_epoch _clip_grad_norm")
_KNOWN_CALLBACKS = _words("""
    DefaultFlowCallback PrinterCallback ProgressCallback NotebookProgressCallback
    EarlyStoppingCallback
""")


def overridden_methods(trainer: Trainer) -> list[str]:
    return overridden(trainer, Seq2SeqTrainer if isinstance(trainer, Seq2SeqTrainer) else Trainer)


def review(trainer: Any) -> None:
    _review_methods(trainer)
    _review_arguments(trainer)
    _review_callbacks(trainer)


def _review_methods(trainer: Any) -> None:
    kind, methods = type(trainer).__name__, overridden_methods(trainer)
    for name in sorted(_REFUSED_METHODS.intersection(methods)):
        raise JobError(
            f"{kind} overrides {name}, and a job takes its own steps. Move what changes the loss "
            "into compute_loss, and remove the rest."
        )
    if names := [name for name in methods if name not in _HONOURED_METHODS | _HARMLESS_METHODS]:
        warn(f"{kind} overrides {', '.join(names)}, which the job will not call.")


def _review_arguments(trainer: Any) -> None:
    args = trainer.args
    refused = [name for name in sorted(REFUSED_ARGUMENTS) if getattr(args, name, None)]
    if refused or args.world_size > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        cause = refused[0] if refused else "a distributed launcher"
        raise JobError(
            f"The Trainer is set up with {cause}, and a job spreads its work itself. Run the "
            "script as one process without that, and pass pipelines= or stages=."
        )
    for name, advice in WARNED_ARGUMENTS.items():
        if getattr(args, name, None):
            warn(f"The job does not honour {name}. {advice}")
    known = HONOURED_ARGUMENTS | HARMLESS_ARGUMENTS | JUDGED_ELSEWHERE | REFUSED_ARGUMENTS
    known |= WARNED_ARGUMENTS.keys() | _read_by_subclass(trainer)
    fields = (each for each in dataclasses.fields(args) if each.name not in known)
    unknown = [each.name for each in fields if not _is_default(getattr(args, each.name), each)]
    added = inspect.signature(Trainer.__init__).parameters.keys() - _KNOWN_PARAMETERS
    unknown += [name for name in sorted(added) if getattr(trainer, name, None)]
    if unknown:
        warn(f"TDML does not know the Trainer's {', '.join(unknown)}, so the job may ignore that.")


def _read_by_subclass(trainer: Any) -> set[str]:
    """The attributes that the user's own methods name, where the job runs those methods."""
    run = _HONOURED_METHODS.intersection(overridden_methods(trainer))
    codes = (getattr(getattr(trainer, name), "__code__", None) for name in run)
    return {name for code in codes if code for name in code.co_names}


def _is_default(value: Any, field: dataclasses.Field[Any]) -> bool:
    made = field.default_factory
    default = field.default if made is dataclasses.MISSING else made()
    return value is default or (value == default) is True


def _review_callbacks(trainer: Any) -> None:
    kinds = [type(each) for each in trainer.callback_handler.callbacks]
    trackers = [each for each in kinds if each.__module__.startswith("transformers.integrations")]
    if trackers:
        warn(
            f"The job does not honour report_to ({', '.join(k.__name__ for k in trackers)}). "
            "Pass report_to to run.follow(), which reports to TensorBoard, MLflow or W&B."
        )
    known = [k for k in kinds if k.__module__.startswith("transformers.")]
    known = [k for k in known if k.__name__ in _KNOWN_CALLBACKS] + trackers
    if others := [each.__name__ for each in kinds if each not in known]:
        warn(
            f"The job will not call {', '.join(others)}: Python code cannot travel. To watch the "
            "job, loop over run.follow()."
        )
