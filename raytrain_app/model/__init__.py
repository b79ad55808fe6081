"""Loads a model, changes it for training, runs it on packs and computes its loss."""
