"""Measuring, comparing and explaining: the code behind the `normkit` command."""
