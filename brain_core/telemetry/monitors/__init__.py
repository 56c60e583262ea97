"""Optional measurements. Each installs itself for the length of a fit, so an absent one costs nothing."""
