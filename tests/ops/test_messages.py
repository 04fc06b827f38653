"""Send and receive. On a device a send waits for its receive, so no test relies on buffering."""

import numpy as np
import pytest

import unicomm as uc
from contract import as_tests
from unicomm._conformance import cases

globals().update(as_tests(cases.messages))


@pytest.mark.cpu_only
@pytest.mark.fails_group
@pytest.mark.sizes(2)
def test_a_message_of_another_shape_is_a_mismatch(me):
    x = me.tensor(np.zeros(8 - 2 * me.rank, np.float32))

    def transfer():
        (uc.recv if me.rank else uc.send)(x, 1 - me.rank, group=me.group)
        me.group.barrier()

    with pytest.raises(uc.MismatchError, match=r"(?s)send.*float32\[8\].*recv.*float32\[6\]"):
        transfer()
