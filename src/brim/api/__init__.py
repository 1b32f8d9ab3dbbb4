"""HTTP: one file for each protocol, which only parses requests and formats answers."""
