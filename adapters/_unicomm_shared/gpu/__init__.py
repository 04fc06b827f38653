"""What the `cuda` and `nccl` backends share, with each other and with the process groups.

`driver` and `streams` need CUDA's optional packages, so a plugin's top level must not import them.
"""
