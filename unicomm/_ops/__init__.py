"""The ops, a file for each family."""
