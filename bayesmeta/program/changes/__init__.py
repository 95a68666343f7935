"""Notices that a model has changed since it was analysed."""
