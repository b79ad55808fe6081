"""Turns rows into examples, with one encoder for each kind of model."""
