"""The hardware. `cuda`, `staging` and `copies` import torch, so import them only when needed."""
