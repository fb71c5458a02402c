"""The rule engine, its rule files, and the passes for what is not a pattern."""
