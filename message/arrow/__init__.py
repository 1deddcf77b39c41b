"""Records as Arrow tables, and Arrow tables as records. Start with `decode`."""
