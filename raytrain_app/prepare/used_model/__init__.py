"""Opens a model that is used and not trained, as by `evaluate`, `predict`, `chat` and a reward."""
