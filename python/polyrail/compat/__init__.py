"""Runs unmodified programs on Polyrail. The packages that they import are in `drop-ins/`."""
