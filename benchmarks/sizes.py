"""CI runs the CPU's benchmarks only to see that they work, so it asks for tiny sizes."""

import os

IS_TINY = os.environ.get("BENCHMARK_TINY") == "1"
