"""Copying a run to remote storage, and back. ``mirror.py`` is the way in."""
