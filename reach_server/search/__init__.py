"""Ranks texts against a request in plain words."""
