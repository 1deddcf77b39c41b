"""The replication state machine, its I/O shell, and the front door."""
