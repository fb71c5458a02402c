from kernel_cache import kernel_cache  # noqa: F401
