"""The three stages of a run."""

import enum


class Stage(enum.Enum):
    """Tells a hook whether it is training, validating or testing.

    Members equal their namesakes in any other enum called ``Stage``, so code that compares with another
    library's ``Stage.TRAIN`` does not fall into its evaluation branch.
    """

    TRAIN = 1
    VALID = 2
    TEST = 3

    def __eq__(self, other: object) -> bool:
        if type(other) is Stage:
            return self is other
        if isinstance(other, enum.Enum) and type(other).__name__ == "Stage":
            return self.name == other.name
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)
