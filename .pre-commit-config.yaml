# The hooks run the tools of the active environment (pip install -e '.[test]'), so pre-commit downloads nothing.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --force-exclude
        language: system
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, pyi, markdown]
        require_serial: true
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(cowa_plugin/.*\.py|pyproject\.toml)$
        pass_filenames: false # pyproject.toml selects the package.
