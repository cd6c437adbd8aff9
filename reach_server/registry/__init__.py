"""What the gateway knows of its providers while it runs."""
