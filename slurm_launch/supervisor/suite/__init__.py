"""Collection, selection, the scheduler and one test's verdict. No I/O happens here."""
