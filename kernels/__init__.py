"""Native activation kernels.

The public names are `forward`, `forward_` and `backward` of `graphopt.kernels.structured`, which
docs/kernels.md describes. Everything else in this package may change.
"""
