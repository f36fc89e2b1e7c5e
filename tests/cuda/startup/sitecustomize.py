"""With this folder on PYTHONPATH, a program that a test starts takes the paths of CUDA too."""

import simulation

simulation.install()
