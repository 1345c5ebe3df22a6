"""The `hotops` command: argument handling and printing."""
