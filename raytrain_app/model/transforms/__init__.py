"""The changes that are made to a model before it trains."""
