"""The HTTP front end: connections, access and routes."""
