"""Ready policies. A policy is any callable `(belief, objective)`; these also choose for many episodes at once."""

from .dynamic import Dynamic
from .myopic import Myopic

__all__ = ["Dynamic", "Myopic"]
