"""The functions behind the commands of the same names."""
