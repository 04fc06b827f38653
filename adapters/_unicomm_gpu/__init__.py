"""What the `cuda` and `nccl` backends share. It is private to them.

`driver` and `streams` need CUDA's optional packages, so a plugin's top level must not import them.
"""
