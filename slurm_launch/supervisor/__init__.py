"""The supervisor. At this level is the attempt from start to end, and what all its tasks share."""
