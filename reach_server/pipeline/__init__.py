"""The order of a call. Start at `calls.py`."""
