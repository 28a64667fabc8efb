"""`replay crash` and `replay minimize` against any engine, over HTTP."""
