"""Checkpoints: which there are, their files, and saving and restoring them."""
