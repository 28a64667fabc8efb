"""Another engine as the backend."""
