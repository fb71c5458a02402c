"""Explicit type promotion: the lattice, the operator table, and the casts that they call for."""
