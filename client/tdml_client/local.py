"""A network on this machine."""

import contextlib
import importlib
from typing import TYPE_CHECKING

from tdml.chain.dev import dev_wallet
from tdml_node.localnet.network import Network

if TYPE_CHECKING:
    from tdml_client.client import Client


class LocalNetwork(Network):
    __doc__ = Network.__doc__

    def client(self) -> "Client":
        """A client with plenty of play money. It is closed with the network."""
        from tdml_client.client import Client  # PyTorch can wait until the network is on its way

        return self._cleanup.enter_context(Client(self.rpc_url, self.contract, dev_wallet(1)))

    def _meanwhile(self) -> None:
        """Import what the first `submit` would."""
        for module in ("tdml_client.submission", "tdml_client.downloads", "torch.export._trace"):
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
