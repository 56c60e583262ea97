"""What release 0.1.0 does, seen through its public API. Every later release must do the same."""
