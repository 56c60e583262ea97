"""A run's state: what it has learnt, where the loop stands, and how both are copied and restored."""
