"""From what the ranks left to a cause, and to whose fault it is. No I/O happens here."""
