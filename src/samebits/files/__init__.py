"""Leaving the user's files as a trial found them."""
