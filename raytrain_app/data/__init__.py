"""Files -> rows -> examples -> steps -> packs."""
