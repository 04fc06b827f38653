"""Pickles of release 0.2 name `deep_ep.Config` and `EventOverlap` by modules of this package."""

import sys

from _unicomm_shared.deep_ep import config, events

sys.modules.update({f"{__name__}.config": config, f"{__name__}.events": events})
