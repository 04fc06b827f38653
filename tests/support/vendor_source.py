"""The source of a small plugin, for `jobs.plugin`."""

# Its all-reduce is wrong on purpose, which shows whether it ran.
VENDOR = """
    import os
    from unicomm.plugin import Backend, Connection, Implementation, hookimpl

    class Vendor(Backend):
        name, device_type = "vendor", "cpu"

        def unavailable(self):
            return os.environ.get("VENDOR_PROBLEM")

        def connect(self, peers, device):
            return Connection()

    def build(call, connection):
        return lambda inputs, outputs: outputs[0].fill(-1)

    def declines(call):
        return "it has no float64" if call.inputs[0].dtype.name == "float64" else None

    @hookimpl
    def unicomm_backends():
        return [Vendor()]

    @hookimpl
    def unicomm_implementations():
        return [Implementation("all_reduce", "vendor", "fill", build, declines, priority=1000)]
"""
