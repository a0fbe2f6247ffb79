"""ELF files, address spaces and native stacks."""
