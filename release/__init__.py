"""What is made from the source for a release: the bundle, and the reference of the commands. Not in the wheel."""
