"""Continuous batching over a paged cache, on span attention.

`transformers`' own continuous batching has one random stream for all replies, so a reply would depend on its batch.
"""
