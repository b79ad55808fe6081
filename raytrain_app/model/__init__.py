"""Loading, LoRA, attention and loss."""
