"""PyTorch and CUDA. Only what has met a tensor, or needs a GPU, imports these modules."""
