"""The same torchrun command with another number of ranks."""
