site_name: torchmil
site_dir: build/manual
strict: true
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [scripts/manual_reference.py]
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true, toc_depth: 3}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/manual_reference.py:FencedExamples]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            merge_init_into_class: true
            docstring_section_style: list
            # Docstrings describe several arguments on one line, and leave the types to the signatures.
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
nav:
  - index.md
  - Guides: [guides/photographs.md, guides/masks.md, guides/slides.md, guides/cohort.md, guides/pytorch.md]
  - Background: [glossary.md, methods.md, accuracy.md, speed.md]
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/tables.md
      - reference/files.md
      - reference/slides.md
      - reference/measures.md
      - reference/training.md
  - development.md
