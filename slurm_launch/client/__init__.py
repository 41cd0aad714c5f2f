"""The client: stage, submit, follow, retry, cancel, clean."""
