"""Which world starts on which slots, and when. No I/O happens here."""
