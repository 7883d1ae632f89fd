"""JSON schemas as grammars that constrain sampling."""
