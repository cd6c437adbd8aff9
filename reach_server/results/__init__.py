"""Outputs that are too large for their reader: how they are cut down, and where the whole is kept."""
