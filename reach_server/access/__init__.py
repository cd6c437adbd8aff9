"""Who is asking, and what they may have. Nothing is allowed by default."""
