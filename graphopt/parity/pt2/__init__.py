"""Checks on exported programs, which torch runs in the worker process."""
