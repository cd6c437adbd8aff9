"""The durable index from a write to the call that claimed it. Start at `ledger.py`."""
