"""Training that ends on the same weights with any number of workers and ranks, and after any crash."""
