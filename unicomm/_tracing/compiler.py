"""The compiler that traces ops. Only torch's dynamo follows the redirects that lead here."""

from .._registry.frameworks import load_framework

compiler = load_framework("torch").compiler()
