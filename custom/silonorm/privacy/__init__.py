"""A site's policy, noise and its accounting, masks for secure sums, and the suppression of small counts."""
