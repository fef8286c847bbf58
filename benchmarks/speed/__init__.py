"""Time, memory and disk space."""
