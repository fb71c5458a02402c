"""The rule language: text to `Rule` objects. Rule files are parsed with `ast` and never evaluated."""
