"""What the four programs agree on. Imports nothing else of ours."""
