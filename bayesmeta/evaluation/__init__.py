"""Compares policies on simulated episodes."""
