"""A processor with fewer vector instructions."""
