"""Pure scheduling logic: no torch, no clock, no I/O."""
