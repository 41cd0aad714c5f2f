"""From a verdict to each kind of report."""
