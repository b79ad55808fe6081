"""Chats: their messages, the template that turns them into text, and where in that text the assistant speaks."""
