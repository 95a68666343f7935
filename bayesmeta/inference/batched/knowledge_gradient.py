"""Moved to `conjugate`."""

from ...conjugate.knowledge_gradient import excess

__all__ = ["excess"]
