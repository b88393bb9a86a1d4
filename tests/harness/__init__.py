"""Real child processes on the `host`, `sim` and `gpu` back ends."""
