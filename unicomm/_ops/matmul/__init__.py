"""The fused matmuls: their definitions, and their portable forms."""
