"""The shapes, types and small integer contents that operators give."""
