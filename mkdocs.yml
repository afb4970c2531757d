# The manual as a site with search: `mkdocs serve`, after `pip install -e '.[dev]'`.
site_name: yalm-jax
site_dir: build/site
strict: true
hooks: [scripts/site_hooks.py]
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Overview: README.md
  - Training:
      - hardware.md
      - data.md
      - ladder.md
      - training.md
      - stability.md
      - scaling.md
      - performance.md
      - experts.md
      - extending.md
  - Models:
      - importing.md
      - chat.md
      - models.md
      - exporting.md
  - Checkpoints:
      - handler.md
      - histories.md
      - trainers.md
      - publishing.md
      - compression.md
  - Reference:
      - commands.md
      - configuration.md
      - format.md
      - glossary.md
      - CHANGELOG.md
  - Explanation:
      - architecture.md
      - codecs.md
      - benchmarks.md
