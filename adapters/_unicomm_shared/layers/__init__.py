"""What the layers of `unicomm_torch` and `unicomm_paddle` share. It is private to those two."""
