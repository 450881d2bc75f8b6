"""Tokeniser, chat templates, detokeniser and parsers."""
