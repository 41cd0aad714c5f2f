"""From flags, config and files to all that a run is."""
