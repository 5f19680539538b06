"""The Lightning hooks, one callback a file."""
