# The hooks use the project's own environment, so their versions are those of pyproject.toml and package.json.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: unsupported
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: unsupported
        files: ^softsense/.*\.py$
        pass_filenames: false
      - id: import-contracts
        name: import contracts
        entry: lint-imports
        language: unsupported
        files: ^softsense/.*\.py$
        pass_filenames: false
      - id: eslint
        name: eslint
        entry: npm run lint
        language: unsupported
        types: [javascript]
        pass_filenames: false
