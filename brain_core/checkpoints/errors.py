"""The ways in which saving and loading fail."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, found or loaded."""


class DamagedCheckpoint(CheckpointError):
    """A checkpoint's files are not as they were written. Recovery passes over such a checkpoint."""


class NonFiniteState(CheckpointError):
    """A save was refused because a tensor has turned NaN or infinite."""
