"""From what users write to token ids."""
