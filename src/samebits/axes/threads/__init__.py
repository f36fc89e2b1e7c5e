"""Other numbers of threads and of cores."""
