"""The user's tools and environments, each episode's in a process of its own.

This package does not import torch, since its modules run in those processes.
"""
