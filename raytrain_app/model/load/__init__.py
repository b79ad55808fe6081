"""Resolves a job's model into files, a config and a tokenizer, and reads its weights."""
