site_name: mmoptim_ext
# scripts/docs.sh links the README and docs/ into one folder, so that both keep their relative links.
docs_dir: build/pages
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # its fonts would come from another host
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warnings: false}  # they describe `lr, eps:` in one line
            docstring_section_style: list
            extensions: [scripts/fence_doctests.py]
            filters: ["!^_"]
            line_length: 100
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false

nav:
  - Overview: README.md
  - Start:
      - docs/install.md
      - docs/tutorial.md
      - docs/migrating.md
      - docs/other_trainers.md
      - docs/troubleshooting.md
  - Train:
      - docs/explain.md
      - docs/fine_tuning.md
      - docs/schedules.md
      - docs/muon.md
      - docs/checkpoints.md
      - docs/long_runs.md
      - docs/weights.md
      - docs/distributed.md
      - docs/recipes.md
      - docs/examples.md
  - Reference:
      - docs/keys.md
      - docs/commands.md
      - docs/optimizers.md
      - docs/api.md
      - docs/benchmarks.md
  - Develop:
      - docs/extending.md
      - docs/architecture.md
