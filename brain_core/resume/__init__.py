"""A run's place in its checkpoints: what is saved and when, and how the same command goes on from there."""
