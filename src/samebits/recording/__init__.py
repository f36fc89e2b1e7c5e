"""Digests, the streams that processes append to, and the recording file that holds a whole trial."""
