"""Groups: the owner of their calls, the ways to get one, and how they end."""
