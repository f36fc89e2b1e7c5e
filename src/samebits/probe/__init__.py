"""Runs inside each Python process of the target, and turns its steps, results and ops into events."""
