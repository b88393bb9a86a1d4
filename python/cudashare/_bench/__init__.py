"""`cudashare bench`: each module is one part, and times cudashare beside its baselines."""
