"""What ranks take outside their arenas, for the plan."""

from brim.engine.messages import Blueprint
from brim.ops.cuda.layout import NCCL_BYTES

SLOT_BYTES = 1 << 20  # what a rank offers in one exchange. More rows take several
GPU_SLOT_BYTES = 8 << 20
_GLOO_BYTES = 200 << 20  # nearly all of it is torch
_RAY_BYTES = 160 << 20  # the driver in the front end, and the actor that holds a rank
_SUPERVISOR_BYTES = 32 << 20


def collective_bytes(blueprint: Blueprint) -> int:
    ranks = blueprint.ranks
    groups = [ranks.shards, ranks.replicas if ranks.pools else 1, *[2] * min(ranks.stages - 1, 2)]
    groups = [size for size in groups if size > 1]
    if blueprint.device == "cuda":
        return NCCL_BYTES * len(groups) + GPU_SLOT_BYTES * (ranks.shards + 1) * (ranks.shards > 1)
    if ranks.remote and groups:  # Gloo gathers into a buffer of its own, and then into ours
        return _GLOO_BYTES + sum(SLOT_BYTES * (2 * size + 1) for size in groups)
    return 2 * SLOT_BYTES * len(groups)


def host_bytes(on_ray: bool, supervised: bool) -> int:
    return _RAY_BYTES * on_ray + _SUPERVISOR_BYTES * supervised
