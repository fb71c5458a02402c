"""Replace the nodes that a target runtime, or an older opset, will not take."""
