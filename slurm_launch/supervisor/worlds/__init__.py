"""The judged role: a task for each world, and the pool that starts them."""
