"""Checks that a command's outputs replace none of its inputs."""
