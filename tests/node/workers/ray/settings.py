from pathlib import Path

from tdml.protocol.terms import Role
from tdml_node.settings import NodeSettings

PASSWORD = "a password that must stay at home"


def settings(**changes):
    nowhere = {"home": Path(), "rpc_url": "", "contract": "", "password": PASSWORD}
    return NodeSettings(role=Role.VALIDATOR, **nowhere, **{"memory_bytes": 2**29} | changes)
