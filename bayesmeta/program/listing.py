"""Joins the outcomes that groups of worlds list into one table."""

import torch

from ..core.errors import ModelError
from .batching import Piece
from .kernel import Kernel
from .rows import distinct_rows, rounded


def merged(kernel: Kernel, pieces: list[Piece], size: int, limit: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    """One table from groups of worlds that each list their outcomes `[n, G, width]` and log probabilities."""
    lists, probs = [], [scores.exp() for _, (_, scores) in pieces]
    if not all(part.isfinite().all() for part in probs):
        raise ModelError(f"{kernel.who} gives its outcomes probabilities that are NaN in some worlds.")
    for (_, (outcomes, _)), chances in zip(pieces, probs, strict=True):
        if outcomes.stride(0) == 0 and not kernel.computed:
            lists.append(outcomes[:1])
        else:  # an impossible combination of draws may compute anything
            likeliest = outcomes[torch.arange(len(outcomes), device=outcomes.device), chances.argmax(1)]
            lists.append(
                torch.where(chances[..., None] > 0, outcomes, likeliest[:, None]) if kernel.computed else outcomes
            )
    listed = torch.cat([outcomes.flatten(0, 1) for outcomes in lists])
    if not listed.isfinite().all():
        raise ModelError(f"{kernel.who} returns NaN or an infinite value in some worlds.")
    distinct, places = distinct_rows(rounded(listed) if kernel.computed else listed)
    if len(distinct) > limit:
        return None
    if len(pieces) == 1 and len(lists[0]) == 1 and torch.equal(distinct, listed):
        return distinct, probs[0].contiguous()
    table = listed.new_zeros(size, len(distinct))
    groups = places.split([outcomes.shape[0] * outcomes.shape[1] for outcomes in lists])
    for (rows, _), outcomes, chances, group in zip(pieces, lists, probs, groups, strict=True):
        index = group.reshape(outcomes.shape[:2]).expand_as(chances)
        table[rows] = chances.new_zeros(len(chances), len(distinct)).scatter_add(1, index, chances)
    return distinct, table
