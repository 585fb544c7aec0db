"""Finds the network interface on which the other nodes of a job reach this node."""

import socket
from ipaddress import ip_address

import torch.distributed as dist

from dinotrain.errors import UserError


def address_for_peers(store: dist.Store, rank: int, world_size: int, first_node: str) -> str:
    """This node's address on its route to the first node. Every rank must call this.

    The first node's route to itself says nothing, so that node uses its route to another node.
    """
    address = _source_address(first_node)
    store.set(f"address/{rank}", address)
    is_first_node = ip_address(address).is_loopback or address == socket.getaddrinfo(first_node, 1)[0][4][0]
    if not is_first_node:
        return address
    for stored in store.multi_get([f"address/{peer}" for peer in range(world_size)]):
        peer_address = stored.decode()
        if peer_address != address and not ip_address(peer_address).is_loopback:
            return _source_address(peer_address)
    return address


def interface_with(address: str) -> str:
    """The name of the network interface that has this address."""
    if ip_address(address).is_loopback:
        return "lo"
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise UserError(f"no network interface has this node's address {address}; name one in GLOO_SOCKET_IFNAME")


def _source_address(host: str) -> str:
    """The local address from which packets to `host` would be sent."""
    family, socket_type, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket_type) as probe:
        probe.connect(address)  # for UDP this only looks up the route, and sends nothing
        return socket.getnameinfo(probe.getsockname(), socket.NI_NUMERICHOST)[0]
