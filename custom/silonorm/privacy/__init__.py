"""A site's policy, privacy accounting and budgets, and DP-SGD."""
