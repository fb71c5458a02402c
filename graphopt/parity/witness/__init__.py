"""Search the inputs' ranges for a witness: an input set on which a model makes a harmful NaN or Inf."""

from graphopt.parity.witness.search import find_witness

__all__ = ["find_witness"]
