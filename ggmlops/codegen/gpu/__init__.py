"""Products and attention for any GPU, written once. A backend supplies the wording of a `GroupPrinter`."""
