"""The command line: flags in, a typed config out, and no logic of its own."""
