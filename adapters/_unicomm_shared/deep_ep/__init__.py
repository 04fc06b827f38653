"""DeepEP's interface on unicomm's ops, for any framework. docs/deep-ep.md describes it."""
