"""`unicomm tune`: the sizes at which each all-reduce algorithm is the fastest."""
