# The manual as a site with search: `mkdocs serve`, after `pip install -e '.[dev]'`.
site_name: yalm-jax
site_dir: build/site
strict: true
hooks: [scripts/site_hooks.py]
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Overview: README.md
  - Tutorials:
      - tutorials/first-model.md
      - tutorials/open-model.md
      - tutorials/own-loop.md
      - tutorials/shrink-history.md
      - tutorials/sharding.md
  - How-to guides:
      - how-to/install.md
      - how-to/data.md
      - how-to/ladder.md
      - how-to/clusters.md
      - how-to/resume.md
      - how-to/recover.md
      - how-to/extend.md
      - how-to/continue.md
      - how-to/chat.md
      - how-to/use.md
      - how-to/export.md
      - how-to/handler.md
      - how-to/histories.md
      - how-to/publish.md
  - Reference:
      - reference/commands.md
      - reference/configuration.md
      - reference/python.md
      - reference/inputs.md
      - reference/families.md
      - reference/inference.md
      - reference/runs.md
      - reference/planner.md
      - reference/checkpoints.md
      - reference/trainers.md
      - reference/folders.md
      - reference/format.md
      - reference/glossary.md
  - Explanation:
      - explanation/recipe.md
      - explanation/guard.md
      - explanation/saving.md
      - explanation/data-order.md
      - explanation/experts.md
      - explanation/forecasts.md
      - explanation/codecs.md
      - explanation/architecture.md
  - Evidence and changes:
      - benchmarks.md
      - hardware.md
      - CHANGELOG.md
