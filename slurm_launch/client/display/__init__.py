"""What the user sees, and types, while a run goes on."""
