"""Move a model's arithmetic between float32 and the half-precision types."""
