"""Heuristic search on a user's implicit graph."""
