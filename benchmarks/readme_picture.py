"""Draws docs/policies.png, the README's picture."""

from pathlib import Path

import bayesmeta as bm


def main():
    names = {"Dynamic": "dynamic VOC", "Blinkered": "blinkered", "Thompson": "Thompson", "Myopic": "myopic VOC"}
    policies = {label: getattr(bm.policies, name)() for name, label in names.items()}
    result = bm.evaluate(bm.problems.bernoulli_arms(3), policies, bm.Price(0.002, budget=20), episodes=20_000, seed=0)
    result.plot().figure.savefig(Path(__file__).parents[1] / "docs" / "policies.png", dpi=110)


if __name__ == "__main__":
    main()
