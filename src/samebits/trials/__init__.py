"""A plan in, a recording out, with the user's files left as they were."""
