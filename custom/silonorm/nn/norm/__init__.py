"""Every way to normalise."""
