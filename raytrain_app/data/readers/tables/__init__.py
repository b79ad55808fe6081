"""Readers of CSV, TSV and Excel files."""
