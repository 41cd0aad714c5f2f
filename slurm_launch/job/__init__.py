"""The supervisor, which is the batch script of an attempt."""
