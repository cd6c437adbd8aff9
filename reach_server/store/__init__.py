"""State behind one narrow interface. It has no domain methods, so each rule is written once, above it."""
