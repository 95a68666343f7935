"""Simulation-based search of a game or simulator that follows OpenSpiel's state protocol."""
