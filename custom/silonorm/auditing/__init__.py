"""The attack that a site runs on its own update."""
