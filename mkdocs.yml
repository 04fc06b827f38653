# `pip install ".[docs]"`, and then `mkdocs serve`.
site_name: unicomm
# The site is the repository's root, so that links to the README and the source work in both.
docs_dir: .
site_dir: ../unicomm-site
exclude_docs: |
  /*
  !/*.md
  !/adapters/**/*.py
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
          paths: [., adapters, adapters/frameworks]
          options:
            extensions: [griffe_sphinx] # `#:` comments describe attributes
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            preload_modules: [_unicomm_shared] # the layers inherit their constructors from there
            merge_init_into_class: true
            docstring_section_style: list
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - First steps:
      - Overview: README.md
      - docs/tutorial.md
      - docs/groups.md
      - docs/ops.md
  - Train a model:
      - docs/moe.md
      - docs/tensor-parallel.md
      - docs/layers.md
      - docs/recipes.md
  - Existing code:
      - docs/torch-distributed.md
      - docs/paddle.md
      - docs/migrating.md
      - docs/deep-ep.md
  - Speed and failures:
      - docs/speed.md
      - docs/formats.md
      - docs/backends.md
      - docs/errors.md
      - docs/observing.md
  - Other chips:
      - docs/ascend.md
      - docs/plugins.md
  - Reference:
      - Ops: docs/reference/ops.md
      - Groups and errors: docs/reference/groups.md
      - Layers and styles: docs/reference/layers.md
      - Commands and settings: docs/reference/commands.md
      - unicomm.plugin: docs/reference/plugin.md
      - Steps: docs/reference/steps.md
  - The project:
      - docs/benchmarks.md
      - docs/tested.md
      - CHANGELOG.md
      - docs/architecture.md
      - CONTRIBUTING.md
