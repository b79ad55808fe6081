"""The reader of JSON and JSONL files."""
