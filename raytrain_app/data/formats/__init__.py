"""The formats of rows: which columns hold a row's prompt, replies, preferences or label."""
