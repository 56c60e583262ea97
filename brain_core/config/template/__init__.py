"""The files that ``brain-core new`` copies."""
