"""A request's life between its protocol and a backend."""
