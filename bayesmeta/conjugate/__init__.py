"""Conjugate families, one to a file, and the proof that a program belongs to them."""

from . import (  # noqa: F401 - each registers its family
    beta,
    dirichlet,
    finite,
    gamma,
    normal,
    normal_gamma,
)
from .family import FAMILIES, ConjugateFamily, register

__all__ = ["FAMILIES", "ConjugateFamily", "register"]
