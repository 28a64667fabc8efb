"""From a conversation or a text to a validated `Prompt`."""
