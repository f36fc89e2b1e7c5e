"""The CPU back end. Vectors and threads only ever span what the order of operations leaves independent."""
