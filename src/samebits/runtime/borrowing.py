"""Whether our loader or `DataParallel` has the global generators just now.

They seed them and put them back, which the sources must not take for the program's own seeding or drawing.
"""

#: One entry for each of them that has the generators.
borrowers: list[object] = []
