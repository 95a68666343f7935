"""Studies: steer real computations, and keep every result."""

from ..core import tables
from .imports import TableModel

tables.use_model(TableModel)
