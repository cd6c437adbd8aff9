"""The small languages of the configuration. Each compiles once, and raises `ValueError` if it can't."""
