"""Training on replies that are sampled in each step, and evaluating by their rewards."""
