"""The one path of a call, from its arguments through a cached plan to its result."""
