"""What a run reports: metric rows, bars, timers, monitors, loggers and the report."""
