from silonorm.methods.plan import Setup  # noqa: F401  # ALIAS: this file goes
