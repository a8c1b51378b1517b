"""Clipping, noise and accounting for what a site sends, and the gradient-inversion audit."""
