"""The records that the API answers with.

The docstring of each, and that below each field, become its OpenAPI text.
"""

from tdml_node.api.schemas.appeals import *  # noqa: F403
from tdml_node.api.schemas.common import *  # noqa: F403
from tdml_node.api.schemas.jobs import *  # noqa: F403
from tdml_node.api.schemas.network import *  # noqa: F403
from tdml_node.api.schemas.nodes import *  # noqa: F403
from tdml_node.api.schemas.rounds import *  # noqa: F403
from tdml_node.api.schemas.terms import *  # noqa: F403
