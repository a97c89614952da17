"""Methods that are written with `normkit.extend` alone, as a user would write one."""
