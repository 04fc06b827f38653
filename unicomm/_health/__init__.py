"""Whether a group has failed and why: its calls so far, and which ranks are alive."""
