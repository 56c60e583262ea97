"""The same faults put to each trainer, and a verdict on what became of the run."""
