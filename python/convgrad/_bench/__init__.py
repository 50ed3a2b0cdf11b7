"""Checks and times convgrad beside PyTorch, for `python -m convgrad bench` and the full benchmark."""
