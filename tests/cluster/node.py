"""A program that starts a node of a test cluster, without the processes that no job uses.

Each of those imports Ray for a second or two, and then polls for as long as the cluster lives. What stays is the GCS,
the raylets, the agents for runtime environments, and the head's Jobs server with its agent.

    node.py head FLAGS OF `ray start`
    node.py worker ADDRESS FOLDER
"""

import shlex
import signal
import sys

from ray._private import node, parameter, services

IDLE = shlex.join([sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"])
AGENT_PORTS = "metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port"


def add_flags(kind, flags):
    """To the command line of each process of a kind. Of two flags with one name, Ray takes the later."""
    start = services.start_ray_process

    def start_with_flags(command, process_type, *more, **options):
        return start([*command, *flags] if process_type == kind else command, process_type, *more, **options)

    services.start_ray_process = start_with_flags


def start_head(*flags):
    from ray.scripts.scripts import start

    if "--include-dashboard=false" not in flags:
        add_flags("dashboard", ["--modules-to-load=JobHead,NodeHead"])
    node.Node.start_ray_client_server = lambda self: None
    start.main(["--head", "--block", "--include-log-monitor=false", *flags])


def start_worker(address, folder):
    """`ray start --address` refuses to run while Ray is confined to loopback."""
    unused_ports = [f"--{port}=-1" for port in AGENT_PORTS]
    add_flags("raylet", [f"--dashboard_agent_command={IDLE}", *unused_ports, f"--undefok={','.join(AGENT_PORTS)}"])
    settings = parameter.RayParams(
        gcs_address=address,
        node_ip_address="127.0.0.1",
        num_cpus=1,
        object_store_memory=10**8,
        min_worker_port=0,
        max_worker_port=0,
        include_log_monitor=False,
        temp_dir=folder,
    )
    node.Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
    print("Ray runtime started")
    signal.pause()


if __name__ == "__main__":
    {"head": start_head, "worker": start_worker}[sys.argv[1]](*sys.argv[2:])
