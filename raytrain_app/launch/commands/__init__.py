"""What the functions of `api` do once their job is loaded. Only `context` is quick to import."""
