"""Checkpoints: finding their files, and reading every format into a few canonical forms."""
