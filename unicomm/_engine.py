"""The former name of `_call`, until its last importers have moved."""

import sys

from ._call import checks, node, outputs, plan, run, watching

__path__: list[str] = []
for _module in (checks, node, outputs, plan, run, watching):
    sys.modules[_module.__name__.replace("._call.", "._engine.")] = _module
