"""Dynamic value of computation: base policies, rollouts and the exact solver."""
