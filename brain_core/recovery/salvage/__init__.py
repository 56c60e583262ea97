"""Saving the good part of a batch: without its bad examples, or in parts that fit in memory."""
