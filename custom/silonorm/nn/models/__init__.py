"""The built-in networks, users' own, and their starting weights."""
