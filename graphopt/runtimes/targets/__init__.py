"""The runtimes that a model can be fitted to."""
