"""Every process that the tests start runs this first. It makes the frameworks quicker to import.

Their imports make a million objects and little garbage, so the collector rests meanwhile.
It treats whatever a test makes as usual.
"""

import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

FRAMEWORKS = ("torch", "paddle")
LARGE_PACKAGES = (*FRAMEWORKS, "torch_npu", "transformers", "peft")


class QuickImport(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if not gc.isenabled() or name.partition(".")[0] not in LARGE_PACKAGES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            super().exec_module(module)
        finally:
            if self.name in FRAMEWORKS:  # a later import could catch a test's objects in this
                gc.freeze()
            if was_enabled:
                gc.enable()


sys.meta_path.insert(sys.meta_path.index(PathFinder), QuickImport)
