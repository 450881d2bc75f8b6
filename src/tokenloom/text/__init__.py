"""The text front end: tokeniser, chat templates, detokeniser, tool-call and reasoning parsers, and grammars."""
