"""The rewrites on exported programs: torch calls are raised to the rule language, and lowered again."""
