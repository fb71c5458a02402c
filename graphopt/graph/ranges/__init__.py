"""Sound ranges: bounds that every element of a value keeps to, whatever the inputs are within theirs."""
