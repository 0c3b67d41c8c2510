"""The optimizer and the consistency loss of the default recipe."""

from .consistency import ConsistencyLoss
from .factory import create_optimizer

__all__ = ["ConsistencyLoss", "create_optimizer"]
