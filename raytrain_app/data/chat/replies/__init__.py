"""The assistant's replies: the format that a template gives them, writing them, and reading generated ones back."""
