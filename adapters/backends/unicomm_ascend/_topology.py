"""Whether the NPUs of a group on one host are all joined by HCCS."""

from __future__ import annotations

import ctypes
import os

from unicomm.plugin import Peers

from . import _cann

_HCCS = 0x01 | 0x40  # directly, or through a switch


def gap_in_mesh(peers: Peers, ordinal: int) -> str | None:
    """Collective. A host of 16 A2 has two meshes of 8, and PCIe cards have none."""
    if any(peers.hosts):
        return "the ranks are on several hosts"
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    views, ordinals = zip(*peers.gather([visible, ordinal]), strict=True)
    if len(set(views)) > 1:
        return "the ranks differ in ASCEND_RT_VISIBLE_DEVICES, which hides their NPUs' links"
    gaps = (_gap(ordinal, other) for other in ordinals if other != ordinal)
    return next(filter(None, peers.gather(next(filter(None, gaps), None))), None)


def _gap(ordinal: int, other: int) -> str | None:
    links = ctypes.c_uint64()
    try:
        _cann.call("aclrtGetDevicesTopo", ordinal, other, ctypes.byref(links))
    except _cann.CannError as error:
        return f"the links between the NPUs are unknown: {error}"
    return None if links.value & _HCCS else f"no HCCS link joins NPUs {ordinal} and {other}"
