"""Run by test_ray.py, in namespaces of its own: two Ray nodes, and servers across them."""

import subprocess
import sys
from pathlib import Path

import psutil

from tests.cluster.rig import LONG, SMALL, all_end, begun, complete
from tests.servers import server

NODES = "127.0.0.2", "127.0.0.3"


def start_nodes(temporary):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    ray = Path(sys.executable).with_name("ray")
    subprocess.run([ray, "get-auth-token", "--generate"], check=True, stdout=subprocess.DEVNULL)
    start = [ray, "start", "--num-cpus=1"]
    start += ["--object-store-memory=80000000", "--disable-usage-stats"]
    head = "--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={temporary}"
    for node, role in zip(NODES, (head, [f"--address={NODES[0]}:6379"]), strict=True):
        subprocess.run([*start, f"--node-ip-address={node}", *role], check=True)


def remote_workers():
    return [
        each
        for each in psutil.process_iter(["cmdline"])
        if "brim.engine.worker" in (each.info["cmdline"] or ())
    ]


def main(model, temporary):
    start_nodes(temporary)
    on_ray = {"RAY_ADDRESS": f"{NODES[0]}:6379"}
    layouts = {
        "--distributed-executor-backend": ("-tp", 2),
        "--data-parallel-backend": ("-dp", 2, "-ep"),
    }
    for flag, layout in layouts.items():
        with server(model, *SMALL, *layout) as local:
            expected = complete(local, 20)
        with server(model, *SMALL, *layout, flag, "ray", env=on_ray) as running:
            assert [complete(running, 20) for _ in range(2)] == [expected] * 2
            ranks = remote_workers()
            assert len({rank.parent().parent() for rank in ranks}) == 2, "one on each raylet"
            assert all(any("torch" in m.path for m in rank.memory_maps()) for rank in ranks), "Gloo"
            if "-tp" in layout:
                running.process.kill()
            else:
                with begun(running, LONG | {"n": 64}) as stream:
                    ranks[0].kill()
                    assert b"was ended by SIGKILL on 127.0.0." in stream.read()
                assert running.wait() == 1
            all_end(ranks)


if __name__ == "__main__":
    main(*sys.argv[1:])
