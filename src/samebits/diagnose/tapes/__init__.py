"""Comparing two tapes. Nothing can be run again here, so nothing is proved."""
