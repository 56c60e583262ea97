"""Reading a run without its program: ``load_weights``, ``brain-core inspect`` and ``brain-core export``."""
