"""Native activation kernels."""
