"""How other libraries name and shape a backbone's tensors. Each layout is stated once, and serves both directions."""
