"""Two recordings to their differences: match the results, compare them, locate the op, and describe it."""
