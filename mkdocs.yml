# `pip install ".[docs]"`, and then `mkdocs serve`.
site_name: unicomm
# The site is the repository's root, so that links to the README and the source work in both.
docs_dir: .
site_dir: ../unicomm-site
exclude_docs: |
  /*
  !/*.md
  !/benchmarks/
  !/docs/
  !/examples/
  !/unicomm/
  !/assets/
  !/search/
  __pycache__/
  *.so

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - same-dir
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [griffe_sphinx] # `#:` comments describe attributes
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            docstring_section_style: list
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Start:
      - Overview: README.md
      - docs/tutorial.md
      - docs/migrating.md
      - CHANGELOG.md
  - Guides:
      - docs/groups.md
      - docs/ops.md
      - docs/moe.md
      - docs/formats.md
      - docs/overlap.md
      - docs/styles.md
      - docs/experts.md
      - docs/layers.md
      - docs/recipes.md
      - docs/torch-distributed.md
      - docs/paddle.md
      - docs/deep-ep.md
      - docs/hosts.md
      - docs/ascend.md
      - docs/errors.md
      - docs/observing.md
      - docs/tuning.md
      - docs/plugins.md
  - Reference:
      - Ops: docs/reference/ops.md
      - Groups and errors: docs/reference/groups.md
      - unicomm.plugin: docs/reference/plugin.md
      - docs/backends.md
      - docs/conformance.md
      - docs/benchmarks.md
  - Internals:
      - docs/architecture.md
      - docs/kernels.md
      - docs/soak.md
      - CONTRIBUTING.md
