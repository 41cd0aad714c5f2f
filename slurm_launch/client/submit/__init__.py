"""Stage a run, and give each attempt its job."""
