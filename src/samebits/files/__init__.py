"""Guarding the user's files, under one rule.

    samebits undoes only what its own trial did, and never removes or overwrites bytes without keeping a copy that the
    report names.

A guard tells the `journal` of each change before the trial makes it. From that `history`, whatever stands at a path can
be told to be the trial's work or somebody else's, and the `rollback` undoes only the former.
"""
