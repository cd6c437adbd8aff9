"""The data that every layer shares, and the one error type. No I/O."""
