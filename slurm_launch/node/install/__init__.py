"""The install: once for each node, under its lock."""
