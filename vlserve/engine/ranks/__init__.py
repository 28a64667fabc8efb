"""An engine whose model is split over several processes, with `--tensor-parallel-size`.

Rank 0 is the engine's own process: it schedules and draws. The others are its children, which run
each of its steps on their shards. They live and die together, so the supervisor sees one engine.
"""
