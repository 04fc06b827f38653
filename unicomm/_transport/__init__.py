"""A group as backends see it: its peers, and the wire to other hosts."""
