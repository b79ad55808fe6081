"""Group Relative Policy Optimization and its variants."""
