"""A network on this machine."""

import importlib
from typing import TYPE_CHECKING

from tdml.core import TdmlError
from tdml_node.localnet.network import NOT_RUNNING, Network

if TYPE_CHECKING:
    from tdml_client.client import Client


class LocalNetwork(Network):
    __doc__ = Network.__doc__

    def client(self) -> "Client":
        """A client with plenty of play money. It is closed with the network."""
        from tdml.chain.dev import dev_wallet  # these can wait until the network is on its way
        from tdml_client.client import Client

        if not self._running:
            raise TdmlError(NOT_RUNNING)
        return self._cleanup.enter_context(Client(self.rpc_url, self.contract, dev_wallet(1)))

    def _meanwhile(self) -> None:
        """Import what the first `submit` would."""
        from tdml.core.torch_internals import preload_export_imports

        preload_export_imports()
        for module in ("client", "submission", "following.downloads"):
            importlib.import_module(f"tdml_client.{module}")
