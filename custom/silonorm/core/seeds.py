from silonorm.core.tensors import derive_seed, random_stream  # noqa: F401  # ALIAS
