"""Generates replies from a model, and reads them as messages."""
