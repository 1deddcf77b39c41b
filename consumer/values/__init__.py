"""State values as bytes, from which each comes back as it was."""
