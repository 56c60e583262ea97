"""Working with objects and recipes that were written for SpeechBrain, which is never imported."""


def is_from_speechbrain(value: object, *names: str) -> bool:
    """Whether the value is an instance of a SpeechBrain class with one of these names."""
    return any(cls.__name__ in names and cls.__module__.startswith("speechbrain.") for cls in type(value).__mro__)
