"""One guarded update: accumulation, precision, gradient norms and buffer protection."""
