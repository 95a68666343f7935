"""Torch's Adam, through its functional form.

The class `torch.optim.Adam` imports the compiler at first use. That takes a second, adds a warning filter and sets an
environment variable.
"""

from collections.abc import Callable

import torch
from torch.optim.adam import adam

from .contexts import plain_torch


def descent(parameters: list[torch.Tensor], memory: float = 0.999) -> Callable[[torch.Tensor, float], None]:
    """A function that takes one step down a loss, at a learning rate. `memory` is Adam's β₂."""
    options = {"beta1": 0.9, "beta2": memory, "eps": 1e-10, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
    with plain_torch():  # a sandbox would widen the counts
        means, squares = ([torch.zeros_like(each) for each in parameters] for _ in range(2))
        counts = [each.new_zeros((), dtype=torch.float32) for each in parameters]

    def step(loss: torch.Tensor, rate: float) -> None:
        slopes = [slope.contiguous() for slope in torch.autograd.grad(loss, parameters)]
        with plain_torch(), torch.no_grad():
            adam(parameters, slopes, means, squares, [], counts, fused=True, lr=rate, **options)  # type: ignore[arg-type]

    return step
