"""The XLA engines, and the fixed shapes of their micro-batches."""
