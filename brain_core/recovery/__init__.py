"""What follows an alarm: diagnosis, incident bundles, replay and rollback."""
