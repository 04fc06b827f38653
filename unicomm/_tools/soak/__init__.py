"""`unicomm soak`: random verified ops, and ranks killed at random moments.

The ops are the collectives, messages, barrier, fused ops and MoE, plain and quantised, of up to
about 8 MiB. One in a thousand runs in a new subgroup. A ring of messages, or a dispatch with its
combine, counts as one. Each rank chooses its own strides, `out=`, delays and started calls.

Every rank compares its results with NumPy's, and checks that its inputs are unchanged. That is
exact except for RMSNorm and `helix_merge`, as matmul operands are small whole numbers.

A rank is killed between ops, inside one or inside `split`. The survivors must name it alone in
`job_ranks`. They then `shrink` and verify 20 ops, and the job restarts at the first unfinished op.
An interrupted rank must also exit cleanly. A job that awaits a stop has a timeout of 3 s.

Before half of the kills and interrupts, and every stop, each op follows an all-reduce in the rank's
row and one in its column of a grid. Some survivors then wait for the lost rank only through others.
Otherwise the error must be a `PeerLostError` whose `ranks` name it too.
"""
