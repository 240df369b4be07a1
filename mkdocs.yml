site_name: gpudsl
site_description: Tensor programs as values, with interchangeable interpreters

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

nav:
  - index.md
  - programs.md
  - tensors.md
  - indexing.md
  - control-flow.md
  - kernels.md
  - nn-random.md
  - interpreters.md
  - gpus.md
  - jax.md
  - semantics.md
  - verification.md
  - performance.md
  - architecture.md
  - reference.md

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true

validation:
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_overloads: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
