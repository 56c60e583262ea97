"""All that a run is: what it has learnt, where it stands, and its place in a checkpoint."""
