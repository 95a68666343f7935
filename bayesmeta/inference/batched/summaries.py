"""Lets rollouts ask a function of the history once for all the histories that it doesn't tell apart.

A call for each history would leave time for a few hundred rollouts. But most functions read little: a count, or the
last step. So answers are kept under the one or two *features* that explain all those seen so far, and *audits* of
the steps that are really run put that to the test. What the audits miss is too rare for the same number of calls to
have shown in a plain simulation. Nothing exact rests on this.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...core.hashing import mix, salts
from ...program.rows import firsts
from .base import padded

LAGS, NAMED = 8, 8  # the latest steps, and the first computations, that have features of their own
# Each step audits this many rows until enough have agreed, and then that many.
EARLY_AUDITS, ENOUGH, AUDITS = 8, 256, 1
# So is any step that this many rows take after the same computations, since a plan may depend on it.
CROWD, MAX_CROWDS = 16, 16
MAX_EXAMPLES, MAX_KNOWN = 768, 100_000

Answer = TypeVar("Answer", bound=Hashable)


@dataclass(frozen=True)
class Summary:
    """What B histories have done since the root, as integers and hashes.

    Attributes:
        by_label: `[B, 4, L]`: each label number's runs, when it last ran, its last outcome and all its outcomes.
        latest: `[B, LAGS]` label numbers, or -1.
        whole: `[B, 5]`: the length, the last computation's streak, the last step, and all steps in order, without
            and with their outcomes.
    """

    by_label: Tensor
    latest: Tensor
    whole: Tensor

    @classmethod
    def empty(cls, like: Tensor) -> "Summary":
        return cls(like.new_zeros(1, 4, NAMED), like.new_full((1, LAGS), -1), like.new_zeros(1, 5))

    def take(self, rows: Tensor) -> "Summary":
        return Summary(*(own.index_select(0, rows) for own in (self.by_label, self.latest, self.whole)))

    def after(self, labels: Tensor, shown: Tensor) -> "Summary":
        """After `labels [B]` ran, with outcomes whose keys are `shown [B]`."""
        (length, streak, _, outline, path), step = self.whole.unbind(1), mix(shown + mix(labels + 1))
        by_label = padded(self.by_label, max(self.by_label.shape[2], int(labels.max()) + 1))
        places = labels[:, None, None].expand(-1, 4, 1)
        runs, _, _, outcomes = by_label.gather(2, places)[..., 0].unbind(1)
        own = torch.stack([runs + 1, length + 1, step, outcomes + step], 1)
        streak = streak * (labels == self.latest[:, 0]) + 1
        whole = torch.stack([length + 1, streak, step, mix(outline + labels + 1), mix(path + step)], 1)
        latest = torch.cat([labels[:, None], self.latest[:, :-1]], 1)
        return Summary(by_label.scatter(2, places, own[..., None]), latest, whole)

    def _own(self, field: int, labels: Tensor) -> Tensor:
        table = self.by_label[:, field]
        table = padded(table, max(table.shape[1], int(labels.max()) + 1))
        return table.gather(1, labels.expand(len(table), -1))

    def runs(self, labels: Tensor) -> Tensor:
        """`[B, M]`, how often each of `labels [B, M]` has run."""
        return self._own(0, labels)

    def streaks(self, labels: Tensor) -> Tensor:
        """`[B, M]`, how many of the latest steps were its runs."""
        return self.whole[:, 1:2] * (labels == self.latest[:, :1])

    def _since(self, labels: Tensor) -> Tensor:
        return torch.where((last := self._own(1, labels)) > 0, self.whole[:, :1] - last, -1)

    def _hashed(self, table: Tensor) -> Tensor:
        return (table * salts(table.shape[1], table.device)).sum(1, keepdim=True)


# From a summary and label numbers `[B, M]`, `[B, M]` or `[B, 1]`. The last is the whole history.
FEATURES: list[Callable[[Summary, Tensor], Tensor]] = [
    Summary.runs,
    Summary.streaks,
    Summary._since,
    lambda own, labels: own.whole[:, :1],
    *(lambda own, labels, lag=lag: own.latest[:, lag, None] for lag in range(LAGS)),
    *(lambda own, labels, n=n: own.by_label[:, 0, n, None] for n in range(NAMED)),
    *(lambda own, labels, n=n: own._since(labels.new_full((1, 1), n)) for n in range(NAMED)),
    lambda own, labels: own._hashed(own.by_label[:, 0] > 0),
    lambda own, labels: own._hashed(own.by_label[:, 0]),
    lambda own, labels: own._hashed(own.latest[:, :3] + 1),
    lambda own, labels: own._own(2, labels),
    lambda own, labels: own._own(3, labels),
    lambda own, labels: own.whole[:, 2:3],
    lambda own, labels: own.by_label[:, 3].sum(1, keepdim=True),
    lambda own, labels: own.whole[:, 3:4],
    lambda own, labels: own.whole[:, 4:],
]
WHOLE = (len(FEATURES) - 1,)


class Memo(Generic[Answer]):
    """Remembers `ask(node, label number)` by the features that it seems to depend on.

    Attributes:
        answers: The distinct ones so far. Rows are given their positions here.
    """

    def __init__(self, ask: Callable[[Any, int], Answer], reads_history: bool = True) -> None:
        self.ask, self.reads_history = ask, reads_history
        self.answers: list[Answer] = []
        self._agreed = 0
        self._numbers: dict[Answer, int] = {}
        self._features: tuple[int, ...] = ()
        self._rivals = [own for size in (1, 2) for own in combinations(range(len(FEATURES) - 1), size)]
        self._known: dict[int, int] = {}
        self._by_path: dict[int, int] = {}  # what was really asked
        self._audited: set[int] = set()
        self._examples: list[tuple[Summary, Tensor, list[int]]] = []
        self._table: Tensor | None = None  # rows of features, label number and answer

    def __call__(self, nodes: np.ndarray, summary: Summary, labels: Tensor, wanted: Tensor | None = None) -> Tensor:
        """`[B, M]` positions in `answers` for `labels [B, M]`; 0 where they are not `wanted`."""
        keys = self._keys(summary, labels)
        entries = torch.arange(keys.numel(), device=keys.device) if wanted is None else wanted.flatten().nonzero()[:, 0]
        distinct, places = keys.flatten()[entries].unique(return_inverse=True)
        if len(self._known) > MAX_KNOWN:
            self._known, self._by_path = {}, {}
        if new := [place for place, key in enumerate(distinct.tolist()) if key not in self._known]:
            own = entries[firsts(places)[new]]
            found = self._asked(nodes, summary, own // keys.shape[1], labels.expand_as(keys).flatten()[own])
            self._known |= zip(distinct[new].tolist(), found, strict=True)
        found = [self._known[key] for key in distinct.tolist()]
        return torch.zeros_like(keys).put_(entries, keys.new_tensor(found)[places])

    def audit(self, nodes: np.ndarray, summary: Summary, labels: Tensor, turn: int, everyone: bool = False) -> bool:
        """Whether some of the rows that run `labels [B]` have the right answers. If not, the features change.

        Each `turn` picks other rows.
        """
        if not self.guesses:
            return True
        outlines = mix(summary.whole[:, 3] + labels + 1)
        distinct, places, counts = outlines.unique(return_inverse=True, return_counts=True)
        rows = torch.arange(len(labels), device=labels.device)
        if not everyone:
            crowds = counts.masked_fill(counts < CROWD, 0).topk(min(MAX_CROWDS, len(counts)))
            crowded = [n for n in crowds.indices[crowds.values > 0].tolist() if int(distinct[n]) not in self._audited]
            self._audited.update(distinct[crowded].tolist())
            others = mix(rows + (turn << 32)).argsort()[: EARLY_AUDITS if self._agreed < ENOUGH else AUDITS]
            rows = torch.cat([firsts(places)[crowded], others])
        rows = rows[firsts(mix(summary.whole[rows, 4] + labels[rows]).unique(return_inverse=True)[1])]
        keys = self._keys(summary.take(rows), labels[rows, None])[:, 0].tolist()
        found = self._asked(nodes, summary, rows, labels[rows])
        self._agreed += len(rows)
        if not (right := all(self._known.setdefault(key, own) == own for key, own in zip(keys, found, strict=True))):
            self._refit()
        return right

    @property
    def guesses(self) -> bool:
        """Whether an answer may be wrong."""
        return self.reads_history and self._features != WHOLE

    def stop_guessing(self) -> None:
        if self.guesses:
            self._features, self._known = WHOLE, {}

    def _keys(self, summary: Summary, labels: Tensor) -> Tensor:
        keys = mix(labels + 1).expand(len(summary.whole), -1)
        for feature in self._features:
            keys = mix(keys + FEATURES[feature](summary, labels))
        return keys

    def _asked(self, nodes: np.ndarray, summary: Summary, rows: Tensor, labels: Tensor) -> list[int]:
        found = []
        paths = mix(summary.whole[rows, 4] + labels).tolist()
        for row, label, path in zip(rows.tolist(), labels.tolist(), paths, strict=True):
            if path not in self._by_path:
                if (answer := self.ask(nodes[row], label)) not in self._numbers:
                    self._numbers[answer] = len(self.answers)
                    self.answers.append(answer)
                self._by_path[path] = self._numbers[answer]
            found.append(self._by_path[path])
        if self.guesses:
            self._examples = [*self._examples[-MAX_EXAMPLES // 4 :], (summary.take(rows), labels[:, None], found)]
        return found

    def _refit(self) -> None:
        """Take the features with the fewest values among those that explain every example."""
        rows = [] if self._table is None else [self._table]
        for summary, labels, found in self._examples:
            features = [feature(summary, labels) for feature in FEATURES]
            rows.append(torch.cat([*features, labels, labels.new_tensor(found)[:, None]], 1))
        self._table, self._examples = torch.cat(rows)[-MAX_EXAMPLES:], []
        (*values, labels, found), rivals = self._table.T, [own for own in self._rivals if own != self._features]
        columns = torch.stack([*values, 0 * labels])
        pairs = labels.new_tensor([(*own, -1)[:2] for own in rivals]).view(-1, 2)
        keys, order = mix(mix(mix(labels + 1) + columns[pairs[:, 0]]) + columns[pairs[:, 1]]).sort()
        same = keys.diff() == 0
        explains = ~(same & (found[order].diff() != 0)).any(1)
        self._rivals = [own for own, kept in zip(rivals, explains.tolist(), strict=True) if kept]
        self._features = self._rivals[int(same.sum(1)[explains].argmax())] if self._rivals else WHOLE
        keys = mix(labels + 1)
        for feature in self._features:
            keys = mix(keys + columns[feature])
        self._known = dict(zip(keys.tolist(), found.tolist(), strict=True))
        self._audited, self._agreed = set(), 0
