"""Study files, their reports and the command line."""
