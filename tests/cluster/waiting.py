"""How a test waits: for a condition, with a deadline."""

import time


def until(condition, seconds=60, what=None):
    """Wait for a truthy value, and return it."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        if waited > seconds:
            raise TimeoutError(f"waited {seconds}s for {what() if callable(what) else what or condition}")
        time.sleep(min(0.03 + waited / 30, 0.25))  # Many a condition starts a program, which other tests pay for.
    return value
