"""Beliefs for many histories at once: what rollouts, the solver and evaluation compute on."""
