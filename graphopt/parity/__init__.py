"""Evidence that two models, or the two sides of a rule, compute the same thing."""
