"""Proves how the values in a program depend on its latents, by tracing it on probe worlds."""
