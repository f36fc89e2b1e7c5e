"""Finds the program's results, digests them, and hands them to the sink."""
