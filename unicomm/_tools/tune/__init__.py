"""`unicomm tune`: the sizes at which each implementation of a collective is the fastest."""
