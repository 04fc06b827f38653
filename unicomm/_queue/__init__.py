"""The order of a group's calls: whose turn it is, the started calls, and their streams."""
