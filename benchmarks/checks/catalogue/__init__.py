"""Programs that train without an error and are wrong, each with a twin in which the mistake is mended.

``MISTAKES[name].program(settings, fixed)`` runs one and returns its Brain. ``settings`` go into the Brain's hparams.
"""

from benchmarks.checks.catalogue import batches, data, language, losses, modes, names, updates, weights
from benchmarks.checks.catalogue.registry import MISTAKES, Mistake

__all__ = ["MISTAKES", "Mistake", "batches", "data", "language", "losses", "modes", "names", "updates", "weights"]
