"""What the check does only for exported programs."""
