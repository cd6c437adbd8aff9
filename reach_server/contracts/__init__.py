"""What may be sent and what must come back, as JSON Schema."""
