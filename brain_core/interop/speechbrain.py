"""Everything that the rest of the package does for SpeechBrain's sake. Nothing in this part imports speechbrain."""

from brain_core.interop.checkpoints import add_recoverable, read_text_state, unfinished_epoch
from brain_core.interop.classes import is_from_speechbrain
from brain_core.interop.loaders import is_seekable, loader_arguments, seek
from brain_core.interop.options import explicit_run_opts
from brain_core.interop.statistics import hooked_modules, place_statistics, statistics_savers
from brain_core.interop.subclasses import SpeechBrainNames, report_skips_to_batch_end, warn_of_uncalled_overrides

__all__ = [
    "SpeechBrainNames",
    "add_recoverable",
    "explicit_run_opts",
    "hooked_modules",
    "is_from_speechbrain",
    "is_seekable",
    "loader_arguments",
    "place_statistics",
    "read_text_state",
    "report_skips_to_batch_end",
    "seek",
    "statistics_savers",
    "unfinished_epoch",
    "warn_of_uncalled_overrides",
]
