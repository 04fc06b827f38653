"""Importing this registers the torch.distributed backend "unicomm"."""

import torch.distributed as _dist

from ._process_group import create as _create

__all__: list[str] = []


def _register() -> None:
    """Also the target of the entry point, which torch calls from 2.14 on."""
    _dist.Backend.register_backend("unicomm", _create, extended_api=True, devices=["cpu", "cuda"])


_register()
