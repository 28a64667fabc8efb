"""`vlserve convert`: documents in, Markdown out."""
