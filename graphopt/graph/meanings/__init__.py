"""What each operator computes: an element of its result, as a function of its index and the inputs.

The prover reads these, through each operator's record. Nothing here imports a solver.
"""
