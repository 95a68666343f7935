"""Many worlds side by side."""

from dataclasses import dataclass
from typing import Any

import torch

from ..core.internals import tree_map_only


@dataclass(frozen=True)
class Worlds:
    """`size` worlds: the prior's latent site values and the Θ it returned, each with that leading dimension."""

    sites: dict[str, torch.Tensor]
    theta: Any
    size: int

    def __len__(self) -> int:
        return self.size

    def take(self, rows: torch.Tensor) -> "Worlds":
        """The worlds at the integer positions `rows`."""
        sites, theta = tree_map_only(torch.Tensor, lambda values: values[rows], (self.sites, self.theta))
        return Worlds(sites, theta, len(rows))
