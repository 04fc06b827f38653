"""The op contract as cases, which `unicomm conformance` and the project's tests both run."""
