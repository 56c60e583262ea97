"""Whether the guards and Rollback repair runs that diverge, and leave healthy runs alone."""
