"""Callbacks that act on a run."""
