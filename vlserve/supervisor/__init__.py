"""The front end's hold on an engine: watchdog, blame and recovery."""
