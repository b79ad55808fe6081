"""Trials of a model that need none of its weights."""
