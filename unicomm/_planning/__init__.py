"""The choice of an implementation for each call, which all ranks make alike."""
