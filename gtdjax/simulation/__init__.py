"""``simulate`` and ``replay``: from a user's request to a job for the engine, and on to a labelled Dataset."""
