"""Checks of a job's settings and its frozen model against the images that it has, or lacks."""
