"""Nodes, values, one record for each operator, and the facts that follow: types and shapes."""
