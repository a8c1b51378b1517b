from silonorm.results.comparison import paired_difference, site_difference  # noqa: F401  # ALIAS
