"""Starting workers. The only package that imports Ray."""
