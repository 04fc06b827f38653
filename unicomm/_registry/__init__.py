"""What the installed plugins offer, and the kernels for devices that none serves."""
