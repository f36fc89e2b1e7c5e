"""Finds causes by running the program again, with one thing changed at a time."""
