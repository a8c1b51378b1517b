"""Models, normalisation layers and tensor roles."""
