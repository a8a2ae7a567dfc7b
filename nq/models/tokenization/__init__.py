"""Tokenizers, pre-tokenizers and chat templates."""
