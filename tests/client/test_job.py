import pytest
import torch

from tdml_client import JobError
from tests.end_to_end.jobs import small_job
from tests.training.harness import Trial


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rounds": 0}, "rounds is 0"),
        ({"batch_size": 1.5}, "a whole number"),
        ({"audit_rate": float("nan")}, "audit_rate is nan"),
        ({"stages": "many"}, "stages is 'many'"),
        ({"micro_batches": 17}, "16 rows cannot make 17"),
        ({"optimizer": torch.optim.SGD}, "must be an instance"),
        ({"lr_schedule": "steps"}, "Choose from: constant, cosine, linear"),
        ({"budget": 0.5}, "'0.5 ether'"),
        ({"allow": []}, "nobody could be hired"),
        ({"validator": "0x12"}, "0x12"),
    ],
)
def test_a_bad_setting_is_refused_when_the_job_is_made(settings, message):
    with pytest.raises(JobError, match=message):
        small_job(**settings)


def test_the_defaults_are_adamw_one_pass_a_round_and_a_tenth_held_out():
    job = small_job(optimizer=None, validation=None, steps_per_round=None, pipelines=4)
    prepared = Trial(job).prepared
    recipe = prepared.spec.recipe
    assert (recipe.optimizer, recipe.groups[0].lr, recipe.steps_per_round) == ("AdamW", 1e-3, 4)
    assert sum(fold.rows for fold in prepared.spec.folds) == 25
    assert prepared.notice.top_k == 4
