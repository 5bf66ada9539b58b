"""The call by which a seat asks its validator to acknowledge its update."""

from tdml.protocol.acknowledgement import Acknowledgement
from tdml.rpc import Method
from tdml.services.messages import AttemptId

__all__ = ["ACKNOWLEDGE", "Acknowledgement"]

ACKNOWLEDGE = Method("seat.acknowledge", AttemptId, Acknowledgement)
