"""For the few tests that must look inside a Brain."""


def private(brain, name):
    return getattr(brain, f"_Brain__{name}")


def parts_of(brain):
    """The Brain, and every object of the package's own classes that it leads to."""
    found, waiting = {}, [brain]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list | tuple):
            waiting += value
        elif id(value) not in found and any(cls.__module__.startswith("brain_core.") for cls in type(value).__mro__):
            found[id(value)] = value
            waiting += getattr(value, "__dict__", {}).values()
    return list(found.values())


def shadowed_methods(brain):
    """The methods that an attribute of one of those objects hides."""
    return sorted(
        f"{type(part).__name__}.{name}"
        for part in parts_of(brain)
        for name in getattr(part, "__dict__", ())
        if callable(getattr(type(part), name, None))
    )
