"""Predicting, generating and chatting with a finished run."""
