"""Batches from iterable data sets that depend on neither the ranks nor the workers.

A *virtual worker* reads a copy of the data set, and is told by `get_worker_info` that it is one of as many workers as a
batch has micro-batches. Real ranks and workers share the virtual ones out. A batch is the next full micro-batches in
their round. What each has left at its end is pooled, and makes up the last ones. This order must never change between
releases.
"""
