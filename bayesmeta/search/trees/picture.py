"""Where a search spent its simulations, as an icicle plot."""

from typing import Any

from ...core.arguments import count
from ...core.plotting import COLOURS, axes
from .game import NOBODY, THEM, US
from .nodes import Node

THINNEST_SHARE = 1e-3  # narrower boxes are under a pixel
THINNEST_LABELLED = 0.025
SOLVED = "solved"
KINDS = {US: "our move", THEM: "their move", NOBODY: "chance", SOLVED: "solved"}
FILLS = {US: COLOURS[5], THEM: COLOURS[1], NOBODY: "#BBBBBB", SOLVED: COLOURS[2]}


def effort_plot(root: Node, order: list[Any], title: str, depth: int, ax: Any = None) -> Any:
    """One box a move, under the move before it and as wide as the simulations that went through it."""
    deepest = count("depth", depth)
    ax = axes(ax, (7.2, 3.6))
    total = max(1, sum(move.visits for move in root.children))
    boxes: dict[Any, list[tuple[int, float, float]]] = {kind: [] for kind in KINDS}
    waiting = [(root, 1, 0.0, 1.0)]
    for node, row, left, stretch in waiting:
        by_effort = lambda child: -child.visits
        for child in sorted(node.children, key=(lambda c: order.index(c.action)) if row == 1 else by_effort):
            width = child.visits * stretch
            if width >= THINNEST_SHARE * total:
                boxes[SOLVED if child.low == child.high else node.turn].append((row, width, left))
                if width >= THINNEST_LABELLED * total:
                    text = str(child.action)[: int(width / total / THINNEST_LABELLED * 2)]
                    ax.text(left + width / 2, row, text, ha="center", va="center", size=8, parse_math=False)
                below = sum(grandchild.visits for grandchild in child.children)
                if below and row < deepest:
                    # One simulation may refute several moves; they then share its width.
                    waiting.append((child, row + 1, left, min(stretch, width / below)))
            left += width
    for kind, drawn in boxes.items():
        if drawn:
            rows, widths, lefts = zip(*drawn, strict=True)
            ax.barh(rows, widths, 0.9, lefts, color=FILLS[kind], edgecolor="white", lw=0.4, label=KINDS[kind])
    ax.set(xlim=(0, total), ylim=(deepest + 0.5, 0.5), xlabel="simulations", ylabel="moves from the root")
    ax.yaxis.get_major_locator().set_params(integer=True)
    ax.set_title(title, parse_math=False)
    if any(boxes.values()):
        ax.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
