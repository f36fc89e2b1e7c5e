"""Reading checkpoints without running anything that is in them, and comparing two."""
