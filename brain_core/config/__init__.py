"""Hparams files, overrides and the experiment folder."""
