"""A small random checkpoint for each family: `TINY`, in the module named for its model type."""
