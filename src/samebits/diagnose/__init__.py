"""Recordings in, findings out. It is handed the function that runs a trial, and starts no process itself."""
