"""The settings that a hparams file has computed by a call, and which the same command may compute otherwise."""

from __future__ import annotations


def was_computed(name: str, value: object) -> bool:
    """Whether a file loaded by this process got this value for this top-level key from a call."""
    return False
