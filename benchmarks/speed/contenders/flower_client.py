"""One of Flower's clients. It takes its server's arguments, and then its shard's number."""

import sys
from pathlib import Path

import numpy as np
import torch
from flwr.client import NumPyClient, start_client  # type: ignore[import-not-found]

from benchmarks.speed.models import build_model, load_rows, train_one_pass
from benchmarks.speed.workload import Workload

Arrays = list[np.ndarray]


class _Client(NumPyClient):  # type: ignore[misc]
    def __init__(self, workload: Workload, shard: int) -> None:
        self._workload, self._model = workload, build_model(workload)
        self._rows = load_rows(workload, shard * workload.shard_rows, workload.shard_rows)

    def get_parameters(self, config: object) -> Arrays:
        return [tensor.numpy() for tensor in self._model.state_dict().values()]

    def fit(self, parameters: Arrays, config: object) -> tuple[Arrays, int, dict[str, float]]:
        state = zip(self._model.state_dict(), map(torch.from_numpy, parameters), strict=True)
        self._model.load_state_dict(dict(state))
        train_one_pass(self._model, self._rows, self._workload)
        return self.get_parameters(config), self._workload.shard_rows, {}


if __name__ == "__main__":
    start_client(
        server_address=f"127.0.0.1:{sys.argv[2]}",
        client=_Client(Workload.from_command_line(), int(sys.argv[4])).to_client(),
        root_certificates=(Path(sys.argv[3]) / "certificate.pem").read_bytes(),
    )
