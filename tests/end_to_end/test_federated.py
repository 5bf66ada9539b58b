import pytest
import torch
from safetensors.torch import save_file
from torch.nn.utils import parameters_to_vector

from tdml.core.tensors import pack
from tdml.services.job_vaults import JobVaults
from tdml.storage.folder import FolderStore
from tdml_client import JobError
from tdml_client.verification import verify
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.end_to_end.test_secrecy import RecordedNetwork, contents, shows
from tests.end_to_end.trials import on_chain

pytestmark = pytest.mark.slow

ROWS = 40_000


def opened(validator, keys):
    """Every blob that the validator holds, decrypted."""
    (folder,) = validator.home.glob("blobs/*/jobs/*")
    vaults = JobVaults(FolderStore(folder), keys)
    blobs = [path for path in folder.rglob("*.*") if path.parent != folder]
    return [vaults[str(path.parent.relative_to(folder))].get(path.stem) for path in blobs]


@pytest.mark.main_case
def test_members_train_on_rows_that_never_leave_and_a_label_flipper_is_kept_out(tmp_path):
    files, markers = [tmp_path / f"{member}.safetensors" for member in range(4)], []
    for member, file in enumerate(files):
        rows, labels = blobs(ROWS, seed=10 + member)
        rows[:, :2] = marker = torch.tensor([0.31415927, -0.27182817]) * (member + 1)
        markers.append(marker.numpy().tobytes())
        save_file({"0": rows, "1": labels}, file)
        assert shows(b"".join(pack({"0": rows[:1]})), markers[-1])
    job = small_job(train="visits", pipelines=4, steps_per_round=20, batch_size=32)
    with RecordedNetwork(4, 4, adversaries=["label-flip"], datasets={"visits": files}) as network:
        run = network.client().submit(job)
        result, (flipper,) = run.wait(), network.hostile()
        checked = verify(run.fetch(tmp_path / "out", evidence=True), network.rpc_url)
        held = opened(network.of_role("validator")[0], run._downloads._remote.vaults._keys)
        seen = [*held, *contents(network.home).values(), network.chain_proxy.traffic]
        sent_bytes = sum(len(proxy.traffic) for proxy in network.proxies.values())
    assert [each.verdicts[flipper] for each in result.rounds] == ["unverified"] * 2
    assert result.rounds[-1].accuracy > 0.8
    assert not result.slashed
    assert_books_balance(result)
    assert checked.ok, checked.problems
    assert "never left them" in checked.notes[0]
    assert len(held) > 10
    assert not any(shows(data, marker) for data in seen for marker in markers)
    assert sent_bytes < files[0].stat().st_size


@pytest.mark.exhaustive
def test_mistakes_end_with_their_cause_and_one_bad_member_of_two_costs_the_other_nothing(tmp_path):
    rows, labels = blobs(256)
    files = [tmp_path / name for name in ("doubles", "narrow")]
    save_file({"0": rows.double(), "1": labels}, files[0])
    save_file({"0": rows[:, :5].contiguous(), "1": labels}, files[1])
    offers = {"good": [files[0]] * 2, "narrow": [files[1]]}
    with QuickNetwork(2, 2, adversaries=["zero"], datasets=offers) as network:
        client, honest = network.client(), network.of_role("trainer")[1].address
        assert (
            client.submit(small_job(train="good")).wait().rounds[-1].verdicts[honest] == "accepted"
        )

        model = small_model()
        wild = {"optimizer": torch.optim.SGD(model.parameters(), lr=1e38), "pipelines": 1}
        allowed = [honest, *(node.address for node in network.of_role("server"))]
        with pytest.raises(JobError, match="Lower the learning rate"):
            client.submit(small_job(model, train="good", allow=allowed, **wild)).wait()

        run = client.submit(small_job(train="narrow", pipelines=1, hire_timeout=600))
        (dismissal,) = on_chain(run, lambda job: job.dismissals).dismissals
        assert "columns, types and labels" in dismissal.reason


def test_members_updates_are_clipped_to_the_bound_and_a_receipt_reproduces_that(tmp_path):
    rows, labels = blobs(256)
    save_file({"0": rows, "1": labels}, file := tmp_path / "rows")
    job = small_job(train="visits", pipelines=1, max_update_norm=0.01)
    start = parameters_to_vector(job.model.parameters()).detach()
    with QuickNetwork(1, 1, datasets={"visits": [file]}) as network:
        run = network.client().submit(job)
        job.model.load_state_dict(run.wait().state_dict)
        checked = verify(run.fetch(tmp_path / "out", evidence=True), network.rpc_url)
    assert 0.01 < (parameters_to_vector(job.model.parameters()) - start).norm() <= 2 * 0.01
    assert (checked.problems, checked.aggregates) == ((), 2)


def test_a_federated_job_needs_its_own_validation_rows():
    with pytest.raises(JobError, match="validation"):
        small_job(train="visits", validation=None)
