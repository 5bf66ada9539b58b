"""Each tracker writes to local files only, and its values are read back."""

import sys
from contextlib import ExitStack

import pytest

from tdml_client import Round, TdmlError
from tdml_client.following.trackers import open_trackers

ROUNDS = [
    Round(n, 1, True, 1 / n, 0.5, "", (), train_loss=2 / n, metrics={"top@5": n / 4}, step=10 * n)
    for n in (1, 2)
]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONSOLE": "off",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
    }
    folders = {f"WANDB_{n}DIR": str(tmp_path) for n in ("", "CACHE_", "CONFIG_", "DATA_")}
    for name, value in (settings | folders).items():
        monkeypatch.setenv(name, value)


def report(report_to):
    with ExitStack() as stack:
        log = open_trackers(report_to, 7, stack)
        for each in ROUNDS:
            log(each)


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {t: [(e.step, e.value) for e in events.Scalars(t)] for t in events.Tags()["scalars"]}


def test_tensorboard_hides_undone_rounds_in_its_own_folder_and_only_marks_the_users(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    rollback = Round(3, 1, False, None, None, "", (), step=10, rollback=2)
    redone = Round(2, 2, True, 0.25, None, "", (), step=20, redone=True)
    with SummaryWriter("mine") as writer, ExitStack() as stack:
        log = open_trackers(["tensorboard", writer], 7, stack)
        for each in (*ROUNDS, rollback, redone):
            log(each)
    (folder,) = tmp_path.glob("runs/*-tdml-job-7")
    served = EventAccumulator(str(folder)).Reload().Tensors("eval/loss")
    assert [(each.step, each.tensor_proto.float_val[0]) for each in served] == [(10, 1), (20, 0.25)]
    assert scalars("mine")["eval/loss"] == [(10, 1), (20, 0.5), (20, 0.25)]
    assert scalars("mine")["train/rollback"] == [(10, 2)]


def test_tensorboard_gets_every_value_by_step_in_its_own_folder_or_the_users(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("mine") as writer:
        report(["tensorboard", writer])
    (folder,) = tmp_path.glob("runs/*-tdml-job-7")
    assert scalars(folder) == scalars("mine")
    assert scalars(folder) == {
        "train/loss": [(10, 2), (20, 1)],
        "eval/loss": [(10, 1), (20, 0.5)],
        "eval/accuracy": [(10, 0.5), (20, 0.5)],
        "eval/top@5": [(10, 0.25), (20, 0.5)],
    }


def test_mlflow_gets_a_run_of_its_own_or_the_one_that_is_open():
    import mlflow

    def history(run, name):
        found = mlflow.MlflowClient().get_metric_history(run.info.run_id, name)
        return [(each.step, each.value) for each in found]

    report("mlflow")
    own = mlflow.last_active_run()
    assert (own.info.run_name, own.info.status) == ("tdml-job-7", "FINISHED")
    assert history(own, "eval/top_5") == [(10, 0.25), (20, 0.5)]
    with mlflow.start_run() as users:
        report("mlflow")
        assert mlflow.active_run().info.run_id == users.info.run_id
    assert history(users, "train/loss") == [(10, 2), (20, 1)]


def wandb_history(path):
    """A run's file is a 7-byte header, then records that each have a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, rows = path.read_bytes(), 7, []
    assert len(data) < 32768, "a longer file splits its records over blocks"
    while at < len(data):
        size = int.from_bytes(data[at + 4 : at + 6], "little")
        items = Record.FromString(data[at + 7 : at + 7 + size]).history.item
        rows.append({each.key or each.nested_key[0]: float(each.value_json) for each in items})
        at += 7 + size
    return [(row["train/global_step"], row["eval/loss"]) for row in rows if "eval/loss" in row]


def test_wandb_gets_a_run_for_each_job_or_the_one_that_is_open(tmp_path):
    import wandb

    try:
        with ExitStack() as stack:
            first = open_trackers("wandb", 6, stack)
            report("wandb")
            for each in ROUNDS:
                first(each)
        assert wandb.run is None
        with wandb.init() as users:
            users.log({"own": 1}, step=500)
            report("wandb")
            assert wandb.run is users
    finally:
        wandb.teardown()
    files = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert list(map(wandb_history, files)) == [[(10, 1), (20, 0.5)]] * 3


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "wandb"])
def test_a_missing_package_names_its_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(TdmlError, match=rf"pip install 'tdml\[{name}\]'"):
        open_trackers(name, 7, ExitStack())


def test_an_unknown_tracker_is_refused_before_any_run_starts(tmp_path):
    with pytest.raises(TdmlError, match=r"report_to has 'comet'\. Give 'tensorboard'"):
        open_trackers(["tensorboard", "comet"], 7, ExitStack())
    assert not list(tmp_path.iterdir())


def test_a_tracker_that_fails_costs_only_a_warning(caplog):
    class FullDisk:
        def add_scalar(self, *_):
            raise OSError("No space left on device")

    report(FullDisk())
    assert "Cannot log round 2" in caplog.text
