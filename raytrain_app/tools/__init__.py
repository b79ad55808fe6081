"""The commands beside training: checking, importing, predicting and looking after runs."""
