"""Times convgrad beside PyTorch on layers of real networks. Run `python -m bench --help`."""
