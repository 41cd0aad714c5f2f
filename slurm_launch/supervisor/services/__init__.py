"""The roles that are not judged."""
