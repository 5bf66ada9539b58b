"""A service on a local network, with audits, encryption and the chain at their defaults.

A line on its standard input has it kill one replica's trainer.
"""

import json
import sys

from benchmarks.speed.harness import kill_family
from tdml_client import LocalNetwork

_ROWS_PER_SECOND = {"cnn": 10_000, "bert": 1_000}
"""More than a replica can do, so that no request is refused for want of pay."""


def main(kind: str) -> None:
    network = LocalNetwork(servers=2, trainers=2)
    from benchmarks.speed import served_models

    model, example = served_models.build(kind), served_models.rows(kind, 4)
    with network:
        service = network.client().serve(
            model,
            example=example.get("input", example),
            replicas=served_models.REPLICAS,
            name=served_models.NAME,
            batch_size=served_models.BATCH_ROWS,
            rows_per_second=_ROWS_PER_SECOND[kind],
            duration="1h",
        )
        print(json.dumps({"TDML": [service.url]}), flush=True)
        for _ in sys.stdin:
            kill_family(next(node.pid for node in network.nodes if node.role == "trainer"))


if __name__ == "__main__":
    main(sys.argv[1])
