"""Other numbers of a loader's workers."""
