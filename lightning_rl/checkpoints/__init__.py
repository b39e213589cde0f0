"""Saving and resuming a run, and reading what any release has saved."""
