"""The scheduler, the block pool and the step loop: integers only, no tensors."""
