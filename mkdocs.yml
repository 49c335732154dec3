site_name: recx
strict: true
use_directory_urls: false
theme: {name: mkdocs, highlightjs: false}  # It then loads nothing from other sites.
plugins: [search]
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
nav:
  - index.md
  - Guides: [tutorial.md, shop.md, paper.md, sensing.md, flower.md, own-model.md, own-federated.md]
  - How it works:
      - convert.md
      - data.md
      - defaults.md
      - evaluation.md
      - runs.md
      - serving.md
      - live.md
      - studies.md
      - federated.md
      - privacy.md
      - large-logs.md
      - gpu.md
      - python.md
      - architecture.md
      - glossary.md
  - Evidence: [results.md, performance.md]
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/models.md
      - reference/data-sets.md
      - reference/python.md
