"""What the commands do: launching ranks, benchmarks, tuning, conformance and the soak."""
