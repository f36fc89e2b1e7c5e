"""Single rows in place of the program's batches."""
