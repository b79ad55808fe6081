"""Estimates of a job's memory, traffic and duration."""
