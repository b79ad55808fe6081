"""Accounts for every value inside a chat: it is rendered or used, or named as unused, or the row is refused."""
