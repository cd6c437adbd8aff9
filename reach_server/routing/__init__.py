"""Which node gets an attempt. All of it is this process's own view, and outlives any one snapshot."""
