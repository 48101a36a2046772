"""The CUDA fast path, which runs only with MINIBERT_FAST_CUDA=1."""
