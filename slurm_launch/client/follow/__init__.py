"""See a run to its end, or look at how far it is."""
