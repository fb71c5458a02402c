"""Time models side by side, for `graphopt bench`."""
