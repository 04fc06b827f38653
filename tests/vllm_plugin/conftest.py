"""These tests need vLLM and adapters/vllm installed. One CI job has them."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("unicomm_vllm") else ["*.py"]
