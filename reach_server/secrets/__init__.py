"""Secrets: how the configuration refers to them, and how they are kept out of what leaves."""
