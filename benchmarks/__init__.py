"""Each figure is measured beside its reference in one run. docs/performance.md has the current ones."""
