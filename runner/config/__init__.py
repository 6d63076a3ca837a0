"""The typed configuration, and how it is composed from YAML files and overrides."""
