"""Calls that outlive their caller and this process: what is stored of them. Start at `call.py`."""
