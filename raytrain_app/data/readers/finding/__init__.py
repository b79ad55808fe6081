"""Finds the files that a source names, on a disk, in object storage or on the hub."""
