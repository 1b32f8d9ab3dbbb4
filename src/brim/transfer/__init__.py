"""Prefill and decode on separate servers: leases on the one side, pulls on the other."""
