"""What runs above calls, on a schedule of its own."""
