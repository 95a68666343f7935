"""Finds closed forms in a plain Pyro program: conjugate blocks, linear-Gaussian kernels, linear utilities."""
