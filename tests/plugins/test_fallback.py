"""A plugin that serves only some group sizes."""

import pytest

from vendor_source import VENDOR

pytestmark = pytest.mark.cpu_only


def test_all_ranks_fall_back_at_a_size_that_a_plugin_declines(jobs):
    pairs_only = (
        VENDOR
        + """
    def declines(call):
        return "it serves 2 ranks" if call.size != 2 else None
    """
    )
    body = """
        world, x = uc.init(), np.ones(1)
        part = world.split(world.rank // 2)
        totals = [uc.all_reduce(x, group=group).item() for group in (world, part)]
        report(world.rank, [*totals, uc.explain("all_reduce", x).declined["vendor.fill"]])
    """
    got = jobs.ranks(3, body, PYTHONPATH=jobs.plugin(pairs_only))
    assert got == [[3, in_part, "it serves 2 ranks"] for in_part in (-1, -1, 1)]


def test_a_backend_with_capitals_can_be_asked_for(jobs):
    body = "report(0, uc.all_reduce(np.ones(1, np.float32)).item())"
    plugin = jobs.plugin(VENDOR.replace('"vendor"', '"Acme"'))
    assert jobs.ranks(1, body, PYTHONPATH=plugin, UNICOMM_BACKENDS="Acme") == [-1]
