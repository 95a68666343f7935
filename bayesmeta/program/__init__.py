"""Runs a one-world Pyro program over many worlds, and finds its structure."""
