"""The simulated CUDA, its ctypes binding and the tests that keep it honest."""
