"""The former place of `abandon`, until its last importer has moved."""

from .._queue.turns import abandon as abandon
