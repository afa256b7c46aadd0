# `pre-commit install` turns this on. It runs the versions in requirements.lock, as CI does.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import rules
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, toml]
