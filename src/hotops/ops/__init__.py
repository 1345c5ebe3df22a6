"""The operators, a folder for each family. docs/architecture.md says what a folder holds."""
