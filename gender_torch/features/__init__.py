"""Feature sets: torch modules from samples to frames."""
