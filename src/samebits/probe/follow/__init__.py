"""Follows the program into its processes and threads, and names each as every run would."""
