"""Random problems, and what PyTorch makes of them in float64."""
