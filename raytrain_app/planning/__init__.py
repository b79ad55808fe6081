"""Automatic choices."""
