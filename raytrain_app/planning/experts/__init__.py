"""What a plan has to know of a mixture of experts."""
