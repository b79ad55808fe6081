"""Trains the trials of a sweep, with Ray Tune as their scheduler."""
