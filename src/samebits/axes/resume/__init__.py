"""Stop the program after a checkpoint, start it again, and compare with the unbroken run."""
