"""Clients that call the supervisor: the debugger's terminal, and `stacks`."""
