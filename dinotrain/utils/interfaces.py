"""Finds the network interface on which the other nodes of a job reach this one."""

import socket
from ipaddress import ip_address

from torch.distributed import Store

from dinotrain.errors import UserError


def address_for_peers(store: Store, rank: int, world_size: int, first_node: str) -> str:
    """The address that reaches the first node; on that node, the one that reaches another. Every rank calls it."""
    own = _source_address(first_node)
    store.set(f"address/{rank}", own)
    if not ip_address(own).is_loopback and own != socket.getaddrinfo(first_node, 1)[0][4][0]:
        return own
    addresses = [address.decode() for address in store.multi_get([f"address/{one}" for one in range(world_size)])]
    peers = (address for address in addresses if address != own and not ip_address(address).is_loopback)
    return next(map(_source_address, peers), own)


def interface_with(address: str) -> str:
    if ip_address(address).is_loopback:
        return "lo"
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise UserError(f"no network interface has this node's address {address}; name one in GLOO_SOCKET_IFNAME")


def _source_address(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # for UDP this only looks up the route, and sends nothing
        return socket.getnameinfo(probe.getsockname(), socket.NI_NUMERICHOST)[0]
