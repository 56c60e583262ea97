"""Time to a trained model, under faults, beside the peers."""
