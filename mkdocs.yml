site_name: flashpool
site_dir: build/site
use_directory_urls: false # so that the site opens from disk
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: public
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_overloads: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            # One entry may describe several arguments. tests/models/test_help.py checks that each is named.
            docstring_options:
              { returns_multiple_items: false, warn_missing_types: false, warn_unknown_params: false }
nav:
  - index.md
  - Guides:
      - guides/models.md
      - guides/pytorch.md
      - guides/graphs.md
      - guides/detectors.md
      - guides/images.md
      - guides/rolling.md
      - guides/larger-than-memory.md
      - guides/ascend.md
  - What to expect:
      - performance.md
      - differences.md
      - platforms.md
      - Changelog: changelog.md
  - Reference:
      - reference/pool.md
      - reference/functions.md
      - reference/models.md
      - reference/nn.md
      - reference/ops.md
      - reference/ascend.md
      - reference/scatter.md
      - reference/ndimage.md
      - reference/moving.md
      - reference/xarray.md
  - For maintainers:
      - design.md
      - kernels.md
      - development.md
