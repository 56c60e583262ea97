"""Guards judge each update from a record of plain numbers."""
