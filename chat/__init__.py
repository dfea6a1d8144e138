"""Teach a model to chat, and talk to it."""
