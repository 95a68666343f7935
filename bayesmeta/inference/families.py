"""Moved to `core.arrays`."""

from ..core.arrays import quantile_index

__all__ = ["quantile_index"]
