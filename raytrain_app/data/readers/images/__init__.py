"""Reads a folder of images as rows."""
