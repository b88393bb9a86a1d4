"""Torch modules as trees of tensors, and back. The core imports `modules` by name."""
