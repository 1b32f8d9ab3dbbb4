"""From the engine's token ids and scores to what users read."""
