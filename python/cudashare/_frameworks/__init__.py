"""Other libraries' tensors, as far as they take Python to describe or to make.

The core imports `adapters` and `pytorch` by name. `import cudashare` loads both, since a first
import in a forked child could find its lock held.
"""
