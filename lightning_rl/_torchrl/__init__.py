"""The adapter between our parts and TorchRL's. It runs only when a TorchRL part needs it."""
