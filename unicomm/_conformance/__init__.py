"""The op contract as cases, which `unicomm conformance` and the project's tests both run.

They cover sizes from 0 to many times a backend's buffers, every dtype, uneven and empty shares,
strided and overlapping tensors, the order of summation, skewed routing, and calls from two threads.
Gradients are compared with complex-step derivatives of a float64 model of all the ranks. A few
cases are for CPU tensors only, among them float16 and float64 gradients.

Moved data and deterministic sums must match bit for bit. Other results may be off by `TOLERANCE` in
tensors.py times a scale, and above four ranks in 16 bits by √(W/4) times that. The scale is the
largest expected value. Where terms may cancel it is their size, as their rounding errors do not
cancel; for a gradient, their root sum of squares.
"""
