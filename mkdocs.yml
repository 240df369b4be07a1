site_name: gpudsl
site_description: Tensor programs as values, with interchangeable interpreters

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [wide.css]
exclude_docs: reexports.py

nav:
  - index.md
  - Tutorials:
      - tutorials/photograph.md
      - tutorials/deblur.md
      - tutorials/heat.md
      - tutorials/seismic.md
      - tutorials/embeddings.md
      - tutorials/neighbours.md
      - tutorials/server.md
      - tutorials/chat.md
      - tutorials/digits.md
      - tutorials/fitting.md
      - tutorials/oracle.md
      - tutorials/recovery.md
      - tutorials/interpreter.md
  - The language:
      - programs.md
      - pipelines.md
      - tensors.md
      - indexing.md
      - control-flow.md
      - kernels.md
      - transformations.md
      - linalg.md
      - nn-random.md
      - semantics.md
  - Running:
      - interpreters.md
      - gpus.md
      - jax.md
      - caching.md
      - dask.md
      - deployment.md
      - formats.md
  - Tools:
      - testing.md
      - looking.md
      - command.md
  - About:
      - performance.md
      - comparison.md
      - verification.md
      - architecture.md
      - gpu-kernels.md
  - reference.md

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
      dedent_subsections: true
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
            extensions: [docs/reexports.py]
