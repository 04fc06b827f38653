"""`unicomm soak`: random verified ops, and ranks killed at random moments."""
