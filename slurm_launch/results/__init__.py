"""From journals to the one verdict."""
