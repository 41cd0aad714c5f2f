"""Start a step, exchange messages with its ranks, and end it."""
