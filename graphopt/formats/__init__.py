"""Model files to and from one in-memory graph."""
