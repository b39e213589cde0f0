site_name: lightning_rl
site_description: Value-based reinforcement learning as PyTorch Lightning modules
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: hooks.py
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
not_in_nav: examples/*

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: ["!^_", "!^on_", "!_step$", "!^(setup|teardown|configure_.*)$"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Tasks:
      - Train from the command line: training.md
      - Use your own env: environments.md
      - Know whether it learnt: evaluation.md
      - Tune the settings: tuning.md
      - Start from earlier work: warm-starts.md
      - Learn from a log: logs.md
      - Lay out a table: tables.md
      - Play Atari: atari.md
      - Stop and resume: resuming.md
      - Use many devices: distributed.md
      - Run a study: studies.md
      - Export and reuse: reuse.md
      - Use Lightning's features: lightning.md
      - Use TorchRL's parts: torchrl.md
      - Come from SB3 or CleanRL: translation.md
  - Algorithms:
      - DQN: dqn.md
      - Continuous and factored actions: actions.md
      - PQN: pqn.md
      - Neural TD: neural-td.md
      - Offline learning and evaluation: offline.md
      - The papers' equations: papers.md
      - The papers' claims: claims.md
  - Reference:
      - Modules: reference/modules.md
      - Datamodules: reference/data.md
      - Callbacks: reference/callbacks.md
      - Networks and rules: reference/parts.md
      - Study files: reference/studies.md
      - Limits: limits.md
      - Performance: performance.md
      - Changelog: CHANGELOG.md
  - Internals:
      - Architecture: architecture.md
      - Contributing: CONTRIBUTING.md
