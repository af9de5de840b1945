"""The Python half of the back end. It is imported in the middle of `import torch`.

PyTorch's own `torch/cuda/*.py` runs unchanged, on top of what these modules add to `torch._C`.
"""
