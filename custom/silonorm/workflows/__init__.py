"""Whole tasks, as the commands and the Python API offer them."""
