"""Flower's FedAvg at its fastest: `start_server`, no evaluation, and no PyTorch in the server.

It runs in Flower's environment, and takes the workload, a port and the folder of the TLS files.
"""

import subprocess
import sys
from pathlib import Path

from benchmarks.speed.workload import Workload, finish, mark


def main(workload: Workload, port: str, folder: Path) -> None:
    command = [sys.executable, "-m", "benchmarks.speed.contenders.flower_client", *sys.argv[1:]]
    clients = [subprocess.Popen([*command, str(shard)]) for shard in range(workload.pipelines)]

    # Imported only now, so that the clients start meanwhile.
    from flwr.server import ServerConfig, start_server  # type: ignore[import-not-found]
    from flwr.server.strategy import FedAvg  # type: ignore[import-not-found]

    def mark_round(number: int, *_: object) -> None:
        if number:
            mark("round")
        if number == workload.rounds:
            mark("model")

    certificate, key = ((folder / name).read_bytes() for name in ("certificate.pem", "key.pem"))
    start_server(
        server_address=f"127.0.0.1:{port}",
        config=ServerConfig(num_rounds=workload.rounds),
        strategy=FedAvg(
            fraction_evaluate=0,
            min_fit_clients=workload.pipelines,
            min_available_clients=workload.pipelines,
            accept_failures=False,
            evaluate_fn=mark_round,
        ),
        certificates=(certificate, certificate, key),
    )
    if any(client.wait() for client in clients):
        raise SystemExit("A Flower client failed.")
    finish()


if __name__ == "__main__":
    main(Workload.from_command_line(), sys.argv[2], Path(sys.argv[3]))
