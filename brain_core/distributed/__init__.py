"""Many processes: the group, its collectives, and how modules are spread over it."""
