"""Files that are staged alone and run by the Python of the tests. They import nothing of ours."""
