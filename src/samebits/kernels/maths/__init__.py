"""Functions of `Value`s, from IEEE 754's basic operations alone. No C library is involved, as those differ."""
