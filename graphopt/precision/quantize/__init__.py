"""`--quantize`: store and compute layers in 8 or 4 bits, as far as an error budget allows."""
