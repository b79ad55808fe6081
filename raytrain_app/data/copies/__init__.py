"""Finds rows that repeat or contradict each other, and eval rows that occur in training."""
