"""HTTP, with JSON, form, multipart or XML bodies."""
