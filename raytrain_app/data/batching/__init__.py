"""Chooses each step's rows, and packs their examples for the ranks."""
