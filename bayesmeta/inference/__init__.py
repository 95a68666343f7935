"""Posteriors and beliefs: enumerated, conjugate, Gaussian and particle."""
