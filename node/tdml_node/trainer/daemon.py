"""The trainer daemon: which jobs it wants."""

import logging
from collections.abc import Iterator
from functools import partial

from tdml_node.compute.datasets import count_rows
from tdml_node.compute.node import ComputeNode
from tdml_node.runtime.host import Host
from tdml_node.runtime.node import Duty
from tdml_node.settings import NodeSettings
from tdml_node.trainer.privacy_listing import keep_privacy_listed

_log = logging.getLogger(__name__)


class Trainer(ComputeNode):
    def __init__(self, settings: NodeSettings, host: Host) -> None:
        super().__init__(settings, host)
        profile = self.profile  # found now, so that no seat waits for it
        if not host.nodes:  # there is a node for each deployment, and all would say the same
            _log.info("It computes with %s.", profile)
            for name, path in settings.datasets.items():
                _log.info("It offers %d rows as %r.", count_rows(path), name)

    def _standing_duties(self) -> Iterator[Duty]:
        yield from super()._standing_duties()
        if self.settings.max_epsilon is not None and self.settings.datasets:
            yield "list the privacy that is left", partial(keep_privacy_listed, self)
