"""The `brim` command: arguments to calls, and nothing more."""
