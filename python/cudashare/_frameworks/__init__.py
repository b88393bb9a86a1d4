"""Other libraries' tensors."""
