"""The parts of `RunCheckpoints`."""
