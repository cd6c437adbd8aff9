"""The order of a call. Start at `gateway.py`."""
