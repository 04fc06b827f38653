"""What several adapters share. It is private to them."""
