"""One module for each protocol. An adapter sends one attempt, and reports what happened."""
