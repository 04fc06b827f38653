"""Pins unicomm to this very version, since `deep_ep` uses one of its private packages."""

from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        from hatchling.version.core import VersionFile

        version = VersionFile(self.root, "../../../unicomm/__init__.py").read(pattern=True)
        metadata["dependencies"] = ["torch>=2.8", f"unicomm=={version}"]
