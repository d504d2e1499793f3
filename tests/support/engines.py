"""Real container engines."""
