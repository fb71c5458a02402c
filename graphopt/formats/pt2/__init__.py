"""PyTorch exported programs, read and written without torch."""
