"""Runs the scheduler's steps on a model, on a CPU or a GPU."""
