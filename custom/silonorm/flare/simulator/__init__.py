"""Studies in FLARE's simulator."""
