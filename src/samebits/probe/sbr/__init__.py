"""The sink that writes a .sbr file, and what else that file notes about a run."""
