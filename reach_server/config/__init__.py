"""From a YAML file to a snapshot, or to a list of all of its mistakes. Start at `load.py`."""
