"""Listing, following, stopping and cleaning runs. All of it works from their storage alone, under any launcher."""
