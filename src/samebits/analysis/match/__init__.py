"""Pairs the results and ops of two recordings."""
