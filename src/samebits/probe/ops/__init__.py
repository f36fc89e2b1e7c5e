"""Records ops, for the runs that are to locate a difference."""
