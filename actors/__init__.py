"""The Ray actors: thin shells over the broker and the consumer runtime."""
