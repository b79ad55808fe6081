"""Objectives: what a row teaches the model. `base.py` has their protocol, and `config/registry.py` lists them."""
