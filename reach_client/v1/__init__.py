"""Stubs generated from `proto/reach/v1` by `make proto`."""
