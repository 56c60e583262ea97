"""Loaders, samplers and batches."""
