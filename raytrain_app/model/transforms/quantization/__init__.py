"""Quantised weights: QLoRA's 4-bit layers, and the checkpoints that are published quantised."""
