"""Each wire protocol's schemas, and its translation to a request and from events."""
