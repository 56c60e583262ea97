"""Checkpoints: the store, retention and preemption."""
