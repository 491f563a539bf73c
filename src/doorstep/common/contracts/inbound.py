"""The hosts and the commands agree on how a way into a guest is listed and logged."""

from doorstep.common.contracts.identity import Identity

# A port can pass to another VM, so a caller may name the instance that it means, in the query or in this header.
INSTANCE_PARAMETER, INSTANCE_HEADER = "doorstep_instance", "x-doorstep-instance"


def target(address: str, channel: str, guest: Identity) -> dict[str, object]:
    """Return the guest as Prometheus's service discovery wants it."""
    labels = {
        "__scheme__": "https",
        "__metrics_path__": f"/channels/{channel}/ports/{guest.port_id}/metrics",
        f"__param_{INSTANCE_PARAMETER}": guest.instance_id,
        "instance": guest.instance_id,
        "project": guest.project_id,
        "network": guest.network_id,
        "port": guest.port_id,
    }
    return {"targets": [address], "labels": labels}


def log_line(service: str, guest: Identity, port: int, caller: str) -> str:
    who = f"instance={guest.instance_id or '-'} project={guest.project_id} port={guest.port_id}"
    return f"service={service} {who} direction=in to={port} caller={caller}"
