"""What every layer needs of the process and its machine. It knows nothing of groups."""
